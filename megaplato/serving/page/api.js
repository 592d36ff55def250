// Calls the server's API. Every failure is an AbortError, or an Error with a message that the page can show.

const MOST_MESSAGES = 2048; // the server's limit for one request

export class KeyError extends Error {}

// Browsers' own messages for a network failure vary, and none is helpful.
const explainedAs = (message) => (error) => {
  throw error.name === "AbortError" ? error : new Error(message);
};
const lost = explainedAs("The connection to the server was lost.");

async function call(path, typedKey, options) {
  const key = typedKey.trim().replace(/[^ -~]/g, "?"); // no key has these, and a header cannot hold them
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(
    explainedAs("The server cannot be reached. Check that it is running, and try again."),
  );
  if (response.ok) return response;
  if (response.status === 401) throw new KeyError(key ? "That API key is wrong." : "This server needs its API key.");
  if (response.status === 413) throw new Error("This is too long to send. Shorten it, or start a new chat.");
  const refusal = await response.json().catch(() => null); // a proxy's error page is not JSON
  throw new Error(refusal?.error?.message ?? `The server is not answering (status ${response.status}). Try again.`);
}

export async function fetchModel(key, signal) {
  const response = await call("v1/models", key, { signal });
  return (await response.json().catch(lost)).data[0];
}

// Yields the chunks of a streamed completion.
export async function* completion(request, key, signal) {
  const messages = request.messages.slice(-MOST_MESSAGES);
  const unsent = request.messages.length - messages.length;
  const body = JSON.stringify({ ...request, messages, stream: true, show_candidates: true });
  const response = await call("v1/chat/completions", key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (;;) {
    const { done, value } = await reader.read().catch(lost);
    if (done) lost(new Error());
    const events = (unread + value).split("\n\n");
    unread = events.pop();
    for (const event of events) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield { ...chunk, dropped_turns: unsent + (chunk.dropped_turns ?? 0) };
    }
  }
}

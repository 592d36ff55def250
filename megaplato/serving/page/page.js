// The chat page. It is a client of the server's own API, and puts text in the page only through textContent.

const element = (id) => document.getElementById(id);
const fromTemplate = (id) => element(id).content.firstElementChild.cloneNode(true);
const numberIn = (id) => (element(id).value === "" ? null : Number(element(id).value));

// A candidate's columns: the key, the heading, and how the value is written.
const COLUMNS = [
  ["z", "z", String],
  ["score", "score", (value) => value.toFixed(3)],
  ["coherence", "coherence", (value) => value.toFixed(3)],
  ["decode_score", "likelihood", (value) => value.toFixed(3)],
  ["text", "reply", String],
];

const turns = []; // each is {role, name, content, view}
let usualSpeaker = null; // whom the model speaks as, if it was trained with names
let writing = null; // the AbortController of the reply that is being written

async function call(path, options = {}) {
  const key = element("key").value.trim().replace(/[^ -~]/g, "?"); // no key has these, and no header can
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error(`The server cannot be reached: ${error.message}`);
  });
  if (response.status === 401) {
    element("key-field").hidden = false;
    element("settings").open = true;
    element("key").focus();
    throw new Error(key ? "That API key is wrong." : "This server needs its API key.");
  }
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function loadModel() {
  try {
    const [model] = (await (await call("v1/models")).json()).data;
    document.title = element("model").textContent = model.id;
    usualSpeaker = model.speaker;
    element("speaker-field").hidden = !usualSpeaker;
    element("speaker").placeholder = usualSpeaker ?? "";
    element("problem").textContent = "";
    if (document.activeElement === element("key")) element("message").focus();
  } catch (error) {
    element("problem").textContent = error.message;
  }
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const events = (unread + part.value).split("\n\n");
    unread = events.pop();
    for (const event of events) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection was lost.");
}

// Makes a change, and keeps the dialogue's end in view unless the reader has scrolled up.
function following(change) {
  const dialogue = element("dialogue");
  const wasAtEnd = dialogue.scrollHeight - dialogue.scrollTop - dialogue.clientHeight < 40;
  change();
  if (wasAtEnd) dialogue.scrollTop = dialogue.scrollHeight;
}

function addTurn(role, name, content) {
  const view = fromTemplate("turn");
  view.className = role;
  view.querySelector("h2").textContent = name ?? (role === "user" ? "you" : "bot");
  view.querySelector("p").textContent = content;
  element("dialogue").append(view);
  view.scrollIntoView();
  turns.push({ role, name, content, view });
  return turns.at(-1);
}

function keepTurns(count) {
  for (const turn of turns.splice(count)) turn.view.remove();
}

function candidatesView(candidates) {
  const view = fromTemplate("candidates");
  view.querySelector("summary").textContent = candidates.length > 1 ? `${candidates.length} candidates` : "1 candidate";
  const columns = COLUMNS.filter(([key]) => candidates[0][key] !== null);
  for (const [, heading] of columns) {
    view.querySelector("tr").append(Object.assign(document.createElement("th"), { textContent: heading }));
  }
  for (const candidate of candidates) {
    const row = view.querySelector("tbody").insertRow();
    for (const [key, , written] of columns) row.insertCell().textContent = written(candidate[key]);
  }
  return view;
}

// Sends the dialogue, and writes the reply into a new turn as it comes.
async function writeReply(signal) {
  const speaker = usualSpeaker && (element("speaker").value.trim() || usualSpeaker);
  const body = JSON.stringify({
    messages: turns.map(({ role, name, content }) => ({ role, name, content })),
    persona: element("persona").value.split("\n").map((line) => line.trim()).filter(Boolean),
    speaker,
    temperature: numberIn("temperature"),
    samples: numberIn("samples"),
    seed: numberIn("seed"),
    stream: true,
    show_candidates: true,
  });
  const reply = addTurn("assistant", speaker, "");
  reply.view.ariaBusy = "true";
  try {
    for await (const chunk of chunksOf(await call("v1/chat/completions", { method: "POST", body, signal }))) {
      reply.content += chunk.choices[0].delta.content ?? "";
      following(() => {
        reply.view.querySelector("p").textContent = reply.content;
        if (chunk.candidates) reply.view.append(candidatesView(chunk.candidates));
      });
    }
  } finally {
    reply.view.ariaBusy = "false";
  }
}

// Takes the last turn of the user's, and any reply to it, back into the box.
function undo() {
  const last = turns.findLastIndex((turn) => turn.role === "user");
  if (last < 0) return;
  element("message").value = [turns[last].content, element("message").value].filter(Boolean).join("\n");
  keepTurns(last);
}

function setWriting(controller) {
  writing = controller;
  element("send").textContent = writing ? "Stop" : "Send";
  element("undo").disabled = element("reset").disabled = Boolean(writing);
}

async function send() {
  const text = element("message").value.trim();
  if (!text || writing) return;
  element("message").value = element("problem").textContent = "";
  addTurn("user", element("name").value.trim() || null, text);
  setWriting(new AbortController());
  try {
    await writeReply(writing.signal);
  } catch (error) {
    const wasStopped = error.name === "AbortError";
    if (!wasStopped) element("problem").textContent = error.message;
    if (!wasStopped || !turns.at(-1).content) undo(); // so that what was typed is not lost
  } finally {
    setWriting(null);
  }
}

element("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  element("message").focus();
  if (writing) writing.abort();
  else send();
});

// The first click of two has turned Send into Stop.
element("send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());

document.addEventListener("keydown", (event) => {
  // In an input method, Enter and Escape belong to the word that is being composed. Safari tells so only by the code.
  if (event.isComposing || event.keyCode === 229) return;
  if (event.key === "Escape") writing?.abort();
  if (event.key === "Enter" && !event.shiftKey && event.target === element("message")) {
    event.preventDefault();
    send();
  }
});

element("undo").addEventListener("click", () => {
  undo();
  element("message").focus();
});

element("reset").addEventListener("click", () => {
  keepTurns(0);
  element("problem").textContent = "";
  element("message").focus();
});

element("key").addEventListener("change", loadModel);
loadModel();

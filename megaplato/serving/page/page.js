// The chat page's controls. The chats and settings are kept in sessionStorage, and so last until the tab is closed.

import { KeyError, completion, fetchModel } from "./api.js";
import { showEnd, showTurn, showTurns } from "./dialogue.js";

const element = (id) => document.getElementById(id);
const numberIn = (id) => (element(id).value === "" ? null : Number(element(id).value));
const showProblem = (message) => (element("problem").textContent = message);

const STORE = `megaplato ${location.pathname}`;
const KEPT_FIELDS = ["message", "persona", "name", "speaker", "temperature", "samples", "seed"]; // and never the key
const touchScreen = matchMedia("(pointer: coarse) and (hover: none)"); // whose keyboard has no Shift+Enter

let chats = [[]]; // each is a list of dialogue.js's turns
let turns = chats[0]; // the chat that is shown
let model = null; // the server's description of it, when it was last asked
let writing = null; // the AbortController of the reply that is being written

function save() {
  const fields = Object.fromEntries(KEPT_FIELDS.map((id) => [id, element(id).value]));
  try {
    sessionStorage.setItem(STORE, JSON.stringify({ chats, shown: chats.indexOf(turns), model, fields }));
  } catch {
    showProblem("The browser has no room to keep this chat, so reloading the page would lose its newest turns.");
  }
}

function restore() {
  try {
    const saved = JSON.parse(sessionStorage.getItem(STORE));
    if (!saved) return;
    ({ chats, model } = saved);
    turns = chats[saved.shown];
    for (const id of KEPT_FIELDS) element(id).value = saved.fields[id];
  } catch {
    // The browser allows no storage, which `save` tells the user.
  }
}

// Shows one of the chats, and lists them all by their first words. Any other that is empty is dropped.
function showChat(chat) {
  turns = chat;
  chats = chats.filter((each) => each.length || each === chat);
  showTurns(turns);
  listChats();
}

function listChats() {
  const options = chats.map((chat) => new Option(chat[0]?.content.slice(0, 60) ?? "(empty)"));
  element("chats").replaceChildren(...options);
  element("chats").selectedIndex = chats.indexOf(turns);
  element("chats").hidden = chats.length === 1;
}

// Called before every message, since the server may have been restarted with another model.
async function loadModel(signal) {
  const found = await fetchModel(element("key").value, signal);
  if (model && found.speaker !== model.speaker) element("speaker").value = "";
  model = found;
  document.title = element("model").textContent = model.id;
  element("speaker").placeholder = model.speaker ?? "";
  element("speaker-field").hidden = !model.speaker;
  element("name-field").hidden = !(model.speaker || model.has_roles);
  // A model with roles never reads a name, but it notices when another person speaks.
  element("name-field").firstChild.textContent = model.speaker ? "Your name" : "Who is speaking";
  if (document.activeElement === element("key")) element("message").focus();
  element("key-field").hidden = true;
}

// It leaves the focus alone, or what is being typed would land in the key's field.
function showError(error) {
  showProblem(error.message);
  if (error instanceof KeyError) element("key-field").hidden = false;
}

const connect = () => loadModel().then(() => showProblem(""), showError);

function fitMessageBox() {
  const box = element("message");
  const form = element("composer");
  form.style.minHeight = `${form.offsetHeight}px`; // so that the dialogue does not move while the box is measured
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight + box.offsetHeight - box.clientHeight}px`;
  form.style.minHeight = "";
}

function setMessage(text) {
  element("message").value = text;
  fitMessageBox();
}

// Moves the user's last message back into the box, and removes any reply to it.
function undo() {
  const last = turns.findLastIndex((turn) => turn.role === "user");
  if (last < 0) return;
  setMessage([turns[last].content, element("message").value].filter(Boolean).join("\n"));
  turns.splice(last);
  showChat(turns);
}

// Sends the dialogue, which ends in `message`, and writes `reply` as it comes.
async function writeReply(message, reply, signal) {
  await loadModel(signal);
  const index = turns.indexOf(reply);
  message.name = (!element("name-field").hidden && element("name").value.trim()) || null;
  reply.name = model.speaker && (element("speaker").value.trim() || model.speaker);
  reply.model = model.id;
  showTurn(index - 1, message);
  showTurn(index, reply, true);
  const request = {
    messages: turns.slice(0, index).map(({ role, name, content }) => ({ role, name, content })),
    persona: element("persona").value.split("\n").map((line) => line.trim()).filter(Boolean),
    speaker: reply.name,
    temperature: numberIn("temperature"),
    samples: numberIn("samples"),
    seed: numberIn("seed"),
  };
  for await (const chunk of completion(request, element("key").value, signal)) {
    const { choices, candidates, truncated = [], dropped_turns: dropped } = chunk;
    const [{ delta, finish_reason: ending }] = choices;
    reply.content += delta.content ?? "";
    if (delta.reasoning_content) reply.reasoning = (reply.reasoning ?? "") + delta.reasoning_content;
    if (ending) {
      message.cuts = truncated;
      Object.assign(reply, { candidates, dropped, cuts: ending === "length" ? ["length"] : [] });
      showTurn(index - 1, message);
    }
    showTurn(index, reply, !ending);
  }
}

function setWriting(controller) {
  writing = controller;
  element("send").textContent = writing ? "Stop" : "Send";
  for (const id of ["undo", "reset", "chats"]) element(id).disabled = Boolean(writing);
}

// Ends a reply that did not finish. If it has no text, the message goes back into the box, so that it is not lost.
function settle() {
  const reply = turns.at(-1);
  if (!reply || reply.candidates) return;
  if (reply.content) showTurn(turns.length - 1, reply);
  else undo();
}

function areSettingsValid() {
  const wrong = element("settings").querySelector(":invalid");
  if (!wrong) return true;
  element("settings").open = true;
  showProblem(wrong.dataset.rule);
  return false;
}

async function send() {
  const content = element("message").value.trim();
  if (!content || writing || !areSettingsValid()) return;
  const message = { role: "user", content };
  const reply = { role: "assistant", content: "", cuts: ["stopped"] }; // until its ending arrives
  turns.push(message, reply);
  setMessage("");
  showProblem("");
  showTurn(turns.length - 2, message);
  showEnd();
  listChats();
  setWriting(new AbortController());
  save();
  try {
    await writeReply(message, reply, writing.signal);
  } catch (error) {
    if (error.name !== "AbortError") showError(error);
    settle();
  } finally {
    setWriting(null);
    save();
  }
}

element("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  element("message").focus();
  if (writing) writing.abort();
  else send();
});

// Ignores the second click of a double click, since the first has turned Send into Stop.
element("send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());

document.addEventListener("keydown", (event) => {
  // While an input method composes a word, Enter and Escape belong to it. Safari shows that only by key code 229.
  if (event.isComposing || event.keyCode === 229) return;
  if (event.key === "Escape") writing?.abort();
  if (event.key === "Enter" && !event.shiftKey && !touchScreen.matches && event.target === element("message")) {
    event.preventDefault();
    send();
  }
});

element("undo").addEventListener("click", () => {
  undo();
  element("message").focus();
});

element("reset").addEventListener("click", () => {
  chats.push([]);
  showChat(chats.at(-1));
  showProblem("");
  element("message").focus();
});

element("chats").addEventListener("change", () => showChat(chats[element("chats").selectedIndex]));
element("key").addEventListener("change", connect);
element("message").addEventListener("input", fitMessageBox);
addEventListener("resize", fitMessageBox);
addEventListener("focus", () => loadModel().catch(() => {})); // the next message tells of any problem
addEventListener("pagehide", save);
document.addEventListener("visibilitychange", save); // a phone may discard a hidden page with no other event

if (touchScreen.matches) Object.assign(element("message"), { placeholder: "Your message", enterKeyHint: "enter" });
restore();
showChat(turns);
settle();
fitMessageBox();
await connect();
if (!element("key-field").hidden && !element("message").value) element("key").focus();

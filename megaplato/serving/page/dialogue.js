// Shows the turns of a chat. Text enters the page only through textContent.
//
// A turn is {role, name, content}. It may have `cuts`, which are keys of CUTS. A reply has the `model` that wrote it
// and any `reasoning`. Once it is complete it has its `candidates`, and how many turns were `dropped` from its prompt.

const dialogue = document.getElementById("dialogue");
const fromTemplate = (id) => document.getElementById(id).content.firstElementChild.cloneNode(true);
const textElement = (tag, textContent) => Object.assign(document.createElement(tag), { textContent });

const CUTS = {
  message: "Too long: the model read only a part of this message.",
  system: "The persona is too long: the model read only a part of it.",
  length: "Cut off: the reply reached its longest length.",
  stopped: "Stopped before its end.",
};

// A candidate's columns: the key, the heading, and how the value is written.
const COLUMNS = [
  ["z", "z", String],
  ["coherence", "coherence", (value) => value.toFixed(3)],
  ["decode_score", "likelihood", (value) => value.toFixed(3)],
  ["text", "reply", String],
];

// The view stays scrolled to the end, whatever changes size, until the reader scrolls up or opens some candidates.
let isFollowing = true;
let lastTop = 0;
const isAtEnd = () => dialogue.scrollHeight - dialogue.scrollTop - dialogue.clientHeight < 8;

function follow() {
  if (isFollowing) dialogue.scrollTop = dialogue.scrollHeight;
  lastTop = dialogue.scrollTop;
}

dialogue.addEventListener("scroll", () => {
  isFollowing = isAtEnd() || (isFollowing && dialogue.scrollTop >= lastTop);
  lastTop = dialogue.scrollTop;
});
new ResizeObserver(follow).observe(dialogue);

// Returns why the server penalised a candidate's score, or null. The page shows this reason instead of the score.
function whyRankedLower(candidate) {
  if (candidate.score >= (candidate.coherence ?? candidate.decode_score)) return null;
  return candidate.has_ended ? "Ranked lower: it repeats itself or the chat." : "Ranked lower: it was cut off.";
}

function candidatesView(candidates) {
  const view = fromTemplate("candidates");
  view.querySelector("summary").textContent = candidates.length > 1 ? `${candidates.length} candidates` : "1 candidate";
  view.querySelector("caption").textContent =
    candidates[0].coherence === null
      ? "Best first, by likelihood: the log-probability for a token, where nearer 0 is likelier."
      : "Best first, by coherence: the probability that the reply fits the chat.";
  const columns = COLUMNS.filter(([key]) => candidates[0][key] !== null);
  view.querySelector("tr").append(...columns.map(([, heading]) => textElement("th", heading)));
  for (const candidate of candidates) {
    const row = view.querySelector("tbody").insertRow();
    row.append(...columns.map(([key, , written]) => textElement("td", written(candidate[key]))));
    const reason = candidates.length > 1 && whyRankedLower(candidate);
    if (reason) row.lastChild.append(textElement("small", reason));
  }
  view.addEventListener("toggle", () => {
    if (view.open) view.scrollIntoView({ block: view.offsetHeight > dialogue.clientHeight ? "start" : "nearest" });
    isFollowing = isAtEnd();
  });
  return view;
}

// Brings the view of the turn at `index` up to date. Its candidates are added once, so that they stay open.
export function showTurn(index, turn, isBeingWritten = false) {
  const view = dialogue.children[index] ?? dialogue.appendChild(fromTemplate("turn"));
  view.className = turn.role;
  view.ariaBusy = String(isBeingWritten);
  view.querySelector("h2").textContent = turn.name ?? turn.model ?? "you";
  view.querySelector("p").textContent = turn.content;
  Object.assign(view.querySelector("blockquote"), { textContent: turn.reasoning ?? "", hidden: !turn.reasoning });
  const notes = isBeingWritten ? [] : (turn.cuts ?? []).map((cut) => CUTS[cut]);
  if (turn.dropped) notes.push(`The chat is too long: the model did not read its first ${turn.dropped} message(s).`);
  view.querySelector(".cuts").replaceChildren(...notes.map((note) => textElement("small", note)));
  if (turn.candidates && !view.querySelector("details")) view.append(candidatesView(turn.candidates));
  follow();
}

export function showTurns(turns) {
  isFollowing = false; // or each turn would be laid out on its own
  dialogue.replaceChildren();
  turns.forEach((turn, index) => showTurn(index, turn));
  showEnd();
}

export function showEnd() {
  isFollowing = true;
  follow();
}

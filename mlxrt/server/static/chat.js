// The page's start, and the chat that is open, which the address names after its `#`.

import { announceEnd, watchReplies } from "./answering.js";
import { drawComposer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { byId, newId, report } from "./dom.js";
import { drawList } from "./list.js";
import { choose, chosenModel, poll } from "./models.js";
import { deleteChat, openStore, recall, remember } from "./store.js";
import { listen, tell } from "./tabs.js";
import { scrollToEnd } from "./thread.js";

// A chat with nothing in it is not stored, so the tab remembers its model.
const TAB_MODEL = "mlxrt.v1.model";
const NO_CHAT = "This browser has no chat at that address.";
const conversations = new Map(); // Those that this tab has opened, by id.
const loads = new Map(); // For each of them, a promise that it has been read.
const addressed = () => location.hash.slice(1);
const answeringHere = () => [...conversations.values()].filter(({ isAnsweringHere }) => isAnsweringHere);
let current = null;
let opened = addressed(); // What the address named when the open chat was last drawn.

const host = {
  changed: (conversation) => conversation === current && draw(),
  typed: drawDraft, // A long thread would take too long to draw for each key.
  saved: redrawList,
  started() {
    report("");
    scrollToEnd();
    byId("message").focus();
  },
};

function redrawList() {
  drawList({
    isOpen: (id) => id === current?.id,
    hasFailed: (id) => Boolean(conversations.get(id)?.problem),
    remove(id) {
      tell("deleted", id);
      remove(id);
    },
  });
}

function create(id) {
  const conversation = new Conversation(id, host);
  conversations.set(id, conversation);
  return conversation;
}

async function load(id) {
  const conversation = conversations.get(id) ?? create(id);
  if (!loads.has(id)) loads.set(id, conversation.record.load());
  await loads.get(id);
  return conversation;
}

function fresh() {
  const conversation = create(newId());
  loads.set(conversation.id, Promise.resolve());
  return conversation;
}

async function remove(id) {
  conversations.get(id)?.abandon();
  conversations.delete(id);
  loads.delete(id);
  if (id === current?.id) show(fresh());
  await deleteChat(id);
  redrawList();
}

function show(conversation) {
  current = conversation;
  byId("log").replaceChildren(current.view.node);
  // The cause may be over by now.
  if (current.problem) current.problem.message = `The last reply failed: ${current.problem.message}`;
  draw();
  redrawList();
  scrollToEnd();
}

function draw() {
  const { isAnswering, problem } = current;
  current.view.draw();
  drawDraft();
  drawButtons(isAnswering);
  drawModel();
  if (problem) report(problem.message, problem.passing);
  current.problem = null;
}

// A draft alone gives a chat its title and its address.
function drawDraft() {
  const { id, record } = current;
  drawComposer(current);
  document.title = record.isEmpty ? "mlxrt" : `${record.title} · mlxrt`;
  drawAddress(record.isEmpty ? "" : id);
}

function drawModel() {
  const { record } = current;
  record.model ??= chosenModel()?.name; // A new chat takes the model on show.
  if (!record.model) return;
  choose(record.model);
  sessionStorage.setItem(TAB_MODEL, record.model);
}

function drawButtons(isAnswering) {
  if (byId("send").hidden === isAnswering) return;
  // The focus would go with the button that is hidden.
  if (document.activeElement.matches("#send, #stop")) byId("message").focus();
  byId("send").hidden = isAnswering;
  byId("stop").hidden = !isAnswering;
  byId("log").classList.toggle("running", isAnswering);
}

function drawAddress(id) {
  if (addressed() !== opened) return; // The reader has asked for another chat, which is being read.
  opened = id;
  // Only on a change, since Safari limits how often this may be called.
  if (id !== addressed()) history.replaceState(null, "", id ? `#${id}` : location.pathname);
}

async function openAddress() {
  const id = addressed();
  const conversation = id ? await load(id) : fresh();
  if (id !== addressed()) return; // The reader has moved on.
  opened = id;
  report(id && conversation.record.isEmpty ? NO_CHAT : "");
  show(conversation);
  byId("message").focus();
}

async function start() {
  const id = addressed() || newId();
  openStore(id);
  const [conversation, lastModel] = await Promise.all([load(id), recall("model")]);
  const { record } = conversation;
  record.model ??= sessionStorage.getItem(TAB_MODEL) ?? lastModel;
  if (addressed() && record.isEmpty) report(NO_CHAT);
  const typedEarly = byId("message").value;
  show(conversation);
  if (typedEarly) conversation.type(record.draft.content + typedEarly);
}

// Other tabs

listen("changed", async (change) => {
  if (!conversations.has(change.chat)) return;
  const conversation = await load(change.chat);
  conversation.record.apply(change);
  host.changed(conversation);
});
listen("listed", redrawList);
listen("deleted", remove); // Again, since this tab may have saved it in the meantime.
listen("stop", (id) => answeringHere().find((conversation) => conversation.id === id)?.stop());
// Another tab is watching a reply, and this one's timers are slow if it is hidden.
listen("roll call", () => answeringHere().forEach((conversation) => conversation.save()));
watchReplies(() => {
  if (current) draw();
  redrawList();
});

// The second click of a double click would land on whatever took the button's place, such as Stop.
function ignoreRepeat(event) {
  if (event.detail < 2 || !event.target.closest("button") || event.target.closest(".versions")) return;
  event.preventDefault();
  event.stopPropagation();
}
document.addEventListener("click", ignoreRepeat, { capture: true });

await start();

byId("stop").onclick = () => current.stop();
byId("new").onclick = () => {
  if (addressed()) history.pushState(null, "", location.pathname);
  openAddress();
};
byId("model").onchange = ({ target }) => {
  report(""); // It was about the last model.
  remember("model", target.value);
  current.chooseModel(target.value);
};
document.onkeydown = ({ key, defaultPrevented, isComposing }) => {
  if (key === "Escape" && !defaultPrevented && !isComposing && !byId("list").matches(":popover-open")) current.stop();
};
window.onhashchange = openAddress;
window.onpagehide = () => {
  for (const conversation of answeringHere()) {
    conversation.save();
    announceEnd(conversation.id);
  }
};
// A page that Back restores has missed the other tabs' news.
window.onpageshow = ({ persisted }) => persisted && location.reload();
poll(() => {
  if (!current.record.model) drawModel();
  current.view.drawReply();
});

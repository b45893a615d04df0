// The list of conversations, and the one that is open, which the address names after its `#`.

import { compose, draft, giveBack, restoreDraft } from "./composer.js";
import { Conversation } from "./conversation.js";
import { byId, element, report } from "./dom.js";
import { choose, poll } from "./models.js";
import { listChats, readMessages, recall, watchOtherTabs } from "./store.js";

const answering = new Map(); // The conversations with a reply in progress, by id.
const host = { changed, giveBack };
let current = fresh();
let listed = "";

function fresh() {
  const id = crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
  return new Conversation(id, [], host);
}

const inHand = (id) => (id === current.id ? current : answering.get(id));
const scrollToEnd = () => (byId("scroller").scrollTop = byId("scroller").scrollHeight);

function changed(conversation) {
  if (conversation.running) answering.set(conversation.id, conversation);
  else answering.delete(conversation.id);
  if (conversation === current && current.running) scrollToEnd();
  draw();
}

function draw() {
  const { id, messages, running, title } = current;
  if (document.activeElement.matches("#send, #stop") || (running && document.activeElement === document.body)) {
    byId("message").focus();
  }
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  byId("log").classList.toggle("running", Boolean(running));
  document.title = messages.length ? `${title} · mlxrt` : "mlxrt";
  history.replaceState(null, "", messages.length ? `#${id}` : location.pathname);
  drawList();
}

async function drawList() {
  const chats = await listChats();
  // Rebuilding an unchanged list would take the focus, or a click, from it.
  const state = JSON.stringify([chats, current.id, [...answering.keys()]]);
  if (state !== listed) byId("chats").replaceChildren(...chats.map(listItem));
  listed = state;
}

function listItem({ id, title, updated }) {
  const date = new Date(updated);
  const isToday = date.toDateString() === new Date().toDateString();
  const when = date.toLocaleString([], isToday ? { timeStyle: "short" } : { dateStyle: "medium" });
  const label = [element("span", {}, title), element("small", {}, answering.has(id) ? "answering" : when)];
  const link = element("a", { href: `#${id}`, title, ariaCurrent: String(id === current.id) }, ...label);
  link.onclick = () => void byId("list").togglePopover(false);
  const onclick = () => confirm(`Delete “${title}”?`) && remove(id);
  return element("li", {}, link, element("button", { ariaLabel: `Delete ${title}`, onclick }, "×"));
}

function remove(id) {
  (inHand(id) ?? new Conversation(id, [], host)).delete();
  if (id === current.id) show(fresh());
  else drawList();
}

function show(conversation) {
  current = conversation;
  byId("log").replaceChildren(current.node);
  draw();
}

async function openAddress() {
  const id = location.hash.slice(1);
  const conversation = inHand(id) ?? new Conversation(id, await readMessages(id), host);
  if (id !== location.hash.slice(1)) return; // The reader has moved on.
  show(conversation.messages.length ? conversation : fresh());
  if (id && !conversation.messages.length) report("This browser has no chat at that address.");
  scrollToEnd();
  byId("message").focus();
}

watchOtherTabs(async ({ id, takesOver }) => {
  if (takesOver) answering.get(id)?.abandon();
  const messages = id === current.id && (await readMessages(id));
  if (!messages || id !== current.id || (current.running && !takesOver)) return drawList();
  show(messages.length ? new Conversation(id, messages, host) : fresh());
});

// The second click of a double click would land on whatever took the button's place, such as Stop.
function ignoreRepeat(event) {
  if (event.detail < 2 || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}
document.addEventListener("click", ignoreRepeat, { capture: true });

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  const question = draft();
  if (!current.takes(question)) return;
  compose("", []);
  current.ask(question);
};
byId("stop").onclick = () => current.running?.abort();
byId("new").onclick = () => {
  if (current.messages.length) history.pushState(null, "", location.pathname);
  report("");
  show(fresh());
  byId("message").focus();
};
document.onkeydown = ({ key, defaultPrevented }) => {
  if (key === "Escape" && !defaultPrevented && !byId("list").matches(":popover-open")) current.running?.abort();
};
window.onhashchange = async () => {
  report("");
  await openAddress();
  if (current.messages.length) choose(current.messages.at(-1).model);
};
window.onpagehide = () => answering.forEach((conversation) => conversation.saveReply());
await Promise.all([restoreDraft(), recall("model").then(choose), openAddress()]);
poll(() => current.redraw());

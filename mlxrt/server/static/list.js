// The list of saved chats.

import { replyInProgress } from "./answering.js";
import { byId, element } from "./dom.js";
import { listChats } from "./store.js";

let drawn = "";

// `page.isOpen`, `page.hasFailed` and `page.remove` each take a chat's id.
export async function drawList(page) {
  const items = (await listChats()).map((chat) => ({
    id: chat.id,
    title: chat.title,
    status: statusOf(chat, page),
    isOpen: page.isOpen(chat.id),
  }));
  // Rebuilding an unchanged list would take the focus, or a click, from it.
  if (JSON.stringify(items) === drawn) return;
  drawn = JSON.stringify(items);
  byId("chats").replaceChildren(...items.map((item) => listItem(item, page)));
}

function statusOf({ id, updated, hasDraft }, page) {
  if (replyInProgress(id)) return "answering";
  if (page.hasFailed(id)) return "failed";
  if (hasDraft) return "draft";
  const date = new Date(updated);
  const isToday = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], isToday ? { timeStyle: "short" } : { dateStyle: "medium" });
}

function listItem({ id, title, status, isOpen }, page) {
  const label = [element("span", {}, title), element("small", {}, status)];
  const link = element("a", { href: `#${id}`, title, ariaCurrent: String(isOpen) }, ...label);
  link.onclick = () => void byId("list").togglePopover(false);
  const onclick = () => {
    const question = replyInProgress(id) ? `Stop the reply in progress, and delete “${title}”?` : `Delete “${title}”?`;
    if (confirm(question)) page.remove(id);
  };
  return element("li", {}, link, element("button", { ariaLabel: `Delete ${title}`, onclick }, "×"));
}

// What the page keeps, in the browser's IndexedDB. The database's version is the format's:
//
//   chats     { id, title, updated, hasDraft, model?, shown? }
//             `updated` is in milliseconds since 1970; `shown` names a message of the version on show
//   messages  { chat, id, parent, created, role: "user", content, images }, with images as data URLs
//             { chat, id, parent, created, role: "assistant", content, reasoning, model, end, skipped,
//               room?, usage?, rate? }
//             `parent` is the id of the message before, or null; messages with one parent are versions
//             `end` is "stop", "length", "repeated", "stopped" or "cut"
//             `skipped` counts the first messages, which the model was not sent
//             `room` is the server's { context, memory } at the time, in tokens and bytes
//             `usage` is { prompt, cached, completion }, in tokens
//   drafts    { chat, name, value }: the box's "text" and "images", and an open editor's "edit <message id>"
//   state     "model", the last that the user chose
//
// Small records let a keystroke or a growing reply be saved without the rest of the chat.
// To change the format, add a step to upgrade.js.

import { report } from "./dom.js";
import { tell } from "./tabs.js";
import { upgrade, VERSION } from "./upgrade.js";

let opened;

// `firstChat` is the id of the chat that the page is about to show.
export function openStore(firstChat) {
  opened = new Promise((resolve, reject) => {
    const opening = indexedDB.open("mlxrt", VERSION);
    opening.onupgradeneeded = ({ oldVersion }) => upgrade(opening.transaction, oldVersion, firstChat);
    opening.onblocked = () => report("Waiting for another tab of this page. Close it, or reload it.");
    opening.onsuccess = () => {
      report("");
      opening.result.onversionchange = () => opening.result.close(); // A newer page wants to upgrade.
      resolve(opening.result);
    };
    opening.onerror = () => reject(opening.error);
  });
}

// The results of the requests that `work` returns, or null: with storage off or full, chatting goes on.
async function transact(mode, work) {
  try {
    const database = await opened;
    const names = [...database.objectStoreNames];
    const transaction = database.transaction(names, mode);
    const requests = work(Object.fromEntries(names.map((name) => [name, transaction.objectStore(name)])));
    transaction.commit(); // At once, in case the page is about to close.
    return await new Promise((resolve, reject) => {
      transaction.oncomplete = () => resolve(requests.map(({ result }) => result));
      transaction.onabort = () => reject(transaction.error);
    });
  } catch (error) {
    report(`This browser is not keeping the chats: ${error?.message || error?.name}`);
    return null;
  }
}

// An array sorts after every string.
const within = (chat) => IDBKeyRange.bound([chat], [chat, []]);

export const remember = (name, value) => transact("readwrite", ({ state }) => [state.put(value, name)]);

export async function recall(name) {
  const [value] = (await transact("readonly", ({ state }) => [state.get(name)])) ?? [];
  return value;
}

export async function listChats() {
  const [found = []] = (await transact("readonly", ({ chats }) => [chats.getAll()])) ?? [];
  return found.sort((one, other) => other.updated - one.updated);
}

// A chat is read and written as a change, { chat, entry, messages, drafts }. `entry` is its record in
// `chats`, and the others are lists of [key, value]. Null removes; an entry that is left out stays.
export async function readChat(chat) {
  const read = ({ chats, messages, drafts }) => [
    chats.get(chat),
    messages.getAll(within(chat)),
    drafts.getAll(within(chat)),
  ];
  const [entry, messages = [], drafts = []] = (await transact("readonly", read)) ?? [];
  return {
    chat,
    entry,
    messages: messages.map((message) => [message.id, message]),
    drafts: drafts.map(({ name, value }) => [name, value]),
  };
}

// Returns whether the change was kept.
export async function writeChat(change) {
  const { chat, entry } = change;
  const results = await transact("readwrite", ({ chats, messages, drafts }) => {
    if (entry) chats.put(entry);
    if (entry === null) chats.delete(chat);
    for (const [id, message] of change.messages) {
      if (message === null) messages.delete([chat, id]);
      else messages.put({ ...message, chat });
    }
    for (const [name, value] of change.drafts) {
      if (value === null) drafts.delete([chat, name]);
      else drafts.put({ chat, name, value });
    }
    return [];
  });
  if (entry !== undefined) tell("listed");
  return results !== null;
}

export async function deleteChat(chat) {
  await transact("readwrite", ({ chats, messages, drafts }) => [
    chats.delete(chat),
    messages.delete(within(chat)),
    drafts.delete(within(chat)),
  ]);
  tell("listed");
}

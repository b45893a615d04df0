// What the page keeps, in the browser's IndexedDB. The database's version is the format's:
//
//   chats     { id, title, updated }, with `updated` in milliseconds since 1970
//   messages  { chat, index, role: "user", content, images }, with images as data URLs
//             { chat, index, role: "assistant", content, reasoning, model, end, skipped, usage?, rate? }
//             `end` is "stop", "length", "stopped" or "cut"; `skipped` counts the first messages,
//             which the model was not sent; `usage` is { prompt, cached, completion }, in tokens
//   state     "draft", "images" and "model", by name
//
// A record for each message lets a growing reply be saved without the history before it.
// To change the format, raise VERSION and convert the old records in `onupgradeneeded`.

import { report } from "./dom.js";

const VERSION = 1;
const otherTabs = new BroadcastChannel("mlxrt.chats");

const opened = new Promise((resolve, reject) => {
  const opening = indexedDB.open("mlxrt", VERSION);
  opening.onupgradeneeded = () => {
    opening.result.createObjectStore("chats", { keyPath: "id" });
    opening.result.createObjectStore("messages", { keyPath: ["chat", "index"] });
    opening.result.createObjectStore("state");
  };
  opening.onsuccess = () => {
    opening.result.onversionchange = () => opening.result.close(); // A newer page wants to upgrade.
    resolve(opening.result);
  };
  opening.onerror = () => reject(opening.error);
});

// The result of the request that `work` returns. With storage off or full, chatting goes on.
async function transact(mode, work) {
  try {
    const database = await opened;
    const names = [...database.objectStoreNames];
    const transaction = database.transaction(names, mode);
    const request = work(Object.fromEntries(names.map((name) => [name, transaction.objectStore(name)])));
    transaction.commit(); // At once, in case the page is about to close.
    return await new Promise((resolve, reject) => {
      transaction.oncomplete = () => resolve(request?.result);
      transaction.onabort = () => reject(transaction.error);
    });
  } catch (error) {
    report(`This browser is not keeping the chats: ${error.message || error.name}`);
  }
}

const from = (id, index) => IDBKeyRange.bound([id, index], [id, Infinity]);

export const recall = (name) => transact("readonly", ({ state }) => state.get(name));
export const remember = (name, value) => transact("readwrite", ({ state }) => state.put(value, name));
export const readMessages = async (id) =>
  (await transact("readonly", ({ messages }) => messages.getAll(from(id, 0)))) ?? [];

export async function listChats() {
  const found = (await transact("readonly", ({ chats }) => chats.getAll())) ?? [];
  return found.sort((one, other) => other.updated - one.updated);
}

// Replaces a chat's messages from `start` on. A chat with none left is deleted.
export async function writeChat({ id, title, messages: all }, start) {
  const tail = all.slice(start);
  await transact("readwrite", ({ chats, messages }) => {
    messages.delete(from(id, start));
    tail.forEach((message, offset) => messages.put({ ...message, chat: id, index: start + offset }));
    return all.length ? chats.put({ id, title, updated: Date.now() }) : chats.delete(id);
  });
  otherTabs.postMessage({ id, takesOver: true });
}

// Saves a reply that has grown.
export async function writeMessage(id, index, message) {
  await transact("readwrite", ({ messages }) => messages.put({ ...message, chat: id, index }));
  otherTabs.postMessage({ id, takesOver: false });
}

// A tab that changes a chat's turns `takesOver`: no other may go on writing a reply to it.
export function watchOtherTabs(listener) {
  otherTabs.onmessage = ({ data }) => listener(data);
}

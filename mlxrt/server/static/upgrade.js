// The steps that bring the database to the format of store.js, from nothing or from any release's.

const STEPS = [toVersion1, toVersion2];
export const VERSION = STEPS.length;

// One transaction holds all the steps, so a failure leaves the old format whole.
export async function upgrade(transaction, oldVersion, firstChat) {
  try {
    for (const step of STEPS.slice(oldVersion)) await step(transaction, firstChat);
  } catch (error) {
    transaction.abort();
    throw error;
  }
}

// A request that fails aborts the transaction by itself.
const resultOf = (request) => new Promise((resolve) => (request.onsuccess = () => resolve(request.result)));

function toVersion1({ db }) {
  db.createObjectStore("chats", { keyPath: "id" });
  db.createObjectStore("messages", { keyPath: ["chat", "index"] });
  db.createObjectStore("state");
}

// Messages become a tree, and the draft and the model become a chat's own.
async function toVersion2(transaction, firstChat) {
  const { db } = transaction;
  const chats = transaction.objectStore("chats");
  const numbered = transaction.objectStore("messages");
  numbered.name = "numbered";
  const messages = db.createObjectStore("messages", { keyPath: ["chat", "id"] });
  db.createObjectStore("drafts", { keyPath: ["chat", "name"] });
  // A chat at a time, since all their images together may not fit in memory.
  for (const chat of await resultOf(chats.getAll())) {
    const old = await resultOf(numbered.getAll(IDBKeyRange.bound([chat.id, 0], [chat.id, Infinity])));
    let parent = null;
    for (const { index, ...message } of old) {
      const id = String(index);
      messages.put({ ...message, id, parent, created: chat.updated });
      parent = id;
    }
    chats.put({ ...chat, hasDraft: false, model: old.at(-1)?.model });
  }
  db.deleteObjectStore("numbered");
  await giveDraftTo(firstChat, transaction);
}

// Version 1 showed its one draft and model in whichever chat was open, so the first to open gets them.
async function giveDraftTo(chat, transaction) {
  const state = transaction.objectStore("state");
  const text = (await resultOf(state.get("draft"))) ?? "";
  const images = (await resultOf(state.get("images"))) ?? [];
  const model = await resultOf(state.get("model"));
  state.delete("draft");
  state.delete("images");
  if (!text && !images.length) return;

  const drafts = transaction.objectStore("drafts");
  if (text) drafts.put({ chat, name: "text", value: text });
  if (images.length) drafts.put({ chat, name: "images", value: images });
  const chats = transaction.objectStore("chats");
  const unsent = { id: chat, title: text.trim().slice(0, 80) || "Image", updated: Date.now() };
  const entry = (await resultOf(chats.get(chat))) ?? unsent;
  chats.put({ ...entry, hasDraft: true, model: model ?? entry.model });
}

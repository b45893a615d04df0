// One chat's data, kept in step with the store and with other tabs. store.js describes the fields.
//
// The messages form a tree. Edit and Regenerate add a branch, so they delete nothing:
//
//   question ─ reply ┬ question ─ reply
//                    └ edited question ┬ reply
//                                      └ regenerated reply

import { readChat, writeChat } from "./store.js";
import { tell } from "./tabs.js";

const TITLE_CHARACTERS = 80;

export class ChatRecord {
  model;
  shown;
  updated = 0;
  #messages = new Map();
  #children = new Map(); // The same messages, by parent.
  #drafts = new Map();
  #unsavedMessages = new Set();
  #unsavedDrafts = new Set();
  #savedEntry = "null"; // As JSON.

  constructor(id) {
    this.id = id;
  }

  get isEmpty() {
    return !this.#messages.size && !this.#drafts.size;
  }

  get title() {
    const { content, images } = this.thread()[0] ?? this.draft;
    const text = content.trim().slice(0, 1000).replace(/\s+/g, " ");
    return [...text].slice(0, TITLE_CHARACTERS).join("") || (images?.length ? "Image" : "New chat");
  }

  // Messages

  message(id) {
    return this.#messages.get(id);
  }

  // The versions of what follows a message, oldest first. Those of the first message follow null.
  children(parent) {
    return this.#children.get(parent) ?? [];
  }

  // From the first message to this one.
  pathTo(id) {
    const path = [];
    for (let message = this.message(id); message; message = this.message(message.parent)) path.push(message);
    return path.reverse();
  }

  // The path to a message, and on from there by the newest versions.
  thread(through = this.shown) {
    const thread = this.pathTo(through);
    for (;;) {
      const next = this.children(thread.at(-1)?.id ?? null).at(-1);
      if (!next) return thread;
      thread.push(next);
    }
  }

  // For a message that is new, or has grown.
  put(message) {
    if (!this.message(message.id)) this.#add(message);
    this.#unsavedMessages.add(message.id);
  }

  // One that others follow stays, or they would be out of reach.
  removeIfLast({ id }) {
    if (this.children(id).length) return;
    this.#remove(id);
    this.#unsavedMessages.add(id);
  }

  #add(message) {
    const versions = [...this.children(message.parent), message];
    versions.sort((one, other) => one.created - other.created);
    this.#children.set(message.parent, versions);
    this.#messages.set(message.id, message);
  }

  #remove(id) {
    const message = this.message(id);
    if (!message) return;
    const versions = this.children(message.parent).filter((version) => version !== message);
    this.#children.set(message.parent, versions);
    this.#messages.delete(id);
  }

  // Drafts

  get draft() {
    return { content: this.#drafts.get("text") ?? "", images: this.#drafts.get("images") ?? [] };
  }

  setText(text) {
    this.#setDraft("text", text || null);
  }

  setImages(images) {
    this.#setDraft("images", images.length ? images : null);
  }

  // The text in a message's editor, or null if that is closed.
  editOf(id) {
    return this.#drafts.get(`edit ${id}`) ?? null;
  }

  setEdit(id, text) {
    this.#setDraft(`edit ${id}`, text);
  }

  #setDraft(name, value) {
    if (value === null) this.#drafts.delete(name);
    else this.#drafts.set(name, value);
    this.#unsavedDrafts.add(name);
    if (!this.#messages.size) this.updated = Date.now();
  }

  // Keeping

  async load() {
    this.apply(await readChat(this.id));
  }

  // Takes in a change that was read, or made by another tab.
  apply({ entry, messages, drafts }) {
    if (entry) Object.assign(this, { model: entry.model, shown: entry.shown, updated: entry.updated });
    for (const [id, message] of messages) {
      if (message === null) this.#remove(id);
      else if (this.message(id)) Object.assign(this.message(id), message); // In place: its view holds it.
      else this.#add(message);
    }
    for (const [name, value] of drafts) {
      if (value === null) this.#drafts.delete(name);
      else this.#drafts.set(name, value);
    }
    if (entry !== undefined) this.#savedEntry = JSON.stringify(entry);
  }

  // Writes only what this tab changed, so that it cannot undo another's work.
  async save() {
    const change = this.#takeChange();
    if (change.entry === undefined && !change.messages.length && !change.drafts.length) return;
    const writing = writeChat(change);
    tell("changed", change);
    if (await writing) return;
    // The next save tries again.
    for (const [id] of change.messages) this.#unsavedMessages.add(id);
    for (const [name] of change.drafts) this.#unsavedDrafts.add(name);
    this.#savedEntry = "";
  }

  #takeChange() {
    const change = {
      chat: this.id,
      messages: [...this.#unsavedMessages].map((id) => [id, this.message(id) ?? null]),
      drafts: [...this.#unsavedDrafts].map((name) => [name, this.#drafts.get(name) ?? null]),
    };
    const entry = this.#entry();
    if (JSON.stringify(entry) !== this.#savedEntry) change.entry = entry;
    this.#savedEntry = JSON.stringify(entry);
    this.#unsavedMessages.clear();
    this.#unsavedDrafts.clear();
    return change;
  }

  #entry() {
    if (this.isEmpty) return null;
    const { id, title, updated, model, shown } = this;
    return { id, title, updated, hasDraft: this.#drafts.size > 0, model, shown };
  }
}

// What the user can do in one chat. A reply goes on while the chat is out of sight.

import { announceEnd, announceStart, replyInProgress } from "./answering.js";
import { Refusal } from "./api.js";
import { roomOf } from "./context.js";
import { newId } from "./dom.js";
import { generate, hasText } from "./generate.js";
import { chosenModel, modelNamed, noteOffline } from "./models.js";
import { ChatRecord } from "./record.js";
import { tell } from "./tabs.js";
import { ThreadView } from "./thread.js";

const SAVE_MS = 1000;

const newMessage = (parent, fields) => ({ id: newId(), parent, created: Date.now(), ...fields });
const isBlank = ({ content, images }) => !content.trim() && !images.length;
const hasBegun = (reply) => hasText(reply) || Boolean(reply.usage);

export class Conversation {
  problem = null; // Why the last reply failed, as { message, passing }, until the user has seen it.
  #controller = null; // Of the reply that this tab is getting.
  #isDeleted = false;
  #host;

  // `host.changed(this)` follows a change, except that `host.typed()` follows one to the box's text.
  // `host.saved()` follows each save, and `host.started()` each request.
  constructor(id, host) {
    this.id = id;
    this.record = new ChatRecord(id);
    this.view = new ThreadView(this);
    this.#host = host;
  }

  // In this tab or in another.
  get isAnswering() {
    return Boolean(replyInProgress(this.id));
  }

  get isAnsweringHere() {
    return Boolean(this.#controller);
  }

  type(text) {
    this.record.setText(text);
    this.save();
    this.#host.typed();
  }

  setImages(images) {
    this.record.setImages(images);
    this.#commit();
  }

  chooseModel(name) {
    this.record.model = name;
    this.#commit();
  }

  // Null closes the editor.
  edit(question, text) {
    this.record.setEdit(question.id, text);
    this.#commit();
  }

  showVersion(message) {
    this.record.shown = message.id;
    this.#commit();
  }

  send() {
    const { record } = this;
    if (this.isAnswering || isBlank(record.draft)) return;
    const question = newMessage(record.thread().at(-1)?.id ?? null, { role: "user", ...record.draft });
    record.setText("");
    record.setImages([]);
    this.#answer(question, { onUndone: () => this.#giveBack(question) });
  }

  // The editor keeps its text until a reply has begun.
  sendEdit(original) {
    const edited = { role: "user", content: this.record.editOf(original.id), images: original.images };
    if (this.isAnswering || isBlank(edited)) return;
    this.#answer(newMessage(original.parent, edited), { onBegun: () => this.record.setEdit(original.id, null) });
  }

  regenerate(reply) {
    if (!this.isAnswering) this.#answer(this.record.message(reply.parent), {});
  }

  stop() {
    if (this.isAnsweringHere) this.#controller.abort();
    else if (this.isAnswering) tell("stop", this.id);
  }

  // Stops, and writes nothing more.
  abandon() {
    this.#isDeleted = true;
    this.#controller?.abort();
  }

  async save() {
    if (this.#isDeleted) return;
    await this.record.save();
    this.#host.saved();
  }

  #commit() {
    this.save();
    this.#host.changed(this);
  }

  // Puts a message before whatever has been typed since.
  #giveBack(question) {
    const { content, images } = this.record.draft;
    this.record.setText([question.content, content].filter(Boolean).join("\n"));
    this.record.setImages([...question.images, ...images]);
  }

  async #answer(question, { onBegun, onUndone }) {
    const { record } = this;
    const model = chosenModel();
    const isNewQuestion = !record.message(question.id);
    // It is "cut" until it ends, so that one saved by a page which then closes is marked.
    const blank = { role: "assistant", content: "", reasoning: "", model: model?.name ?? "", end: "cut", skipped: 0 };
    const reply = newMessage(question.id, blank);
    // If the page closes before the reply begins, the chat opens on the version that it showed before.
    record.shown = record.thread().at(-1)?.id;
    record.model = model?.name ?? record.model;
    record.updated = Date.now();
    if (isNewQuestion) record.put(question);
    record.put(reply);
    this.#controller = new AbortController();
    announceStart({ chat: this.id, id: reply.id, model: reply.model });
    this.#commit();
    this.#host.started();

    const saving = setInterval(() => this.save(), SAVE_MS);
    await this.#receive(reply, model, onBegun);
    clearInterval(saving);
    record.put(reply);
    if (!hasBegun(reply)) {
      // Nothing came of the turn, so it is undone, and what was typed can be sent again.
      record.removeIfLast(reply);
      if (isNewQuestion) record.removeIfLast(question);
      if (!record.message(question.id)) onUndone?.();
    }
    this.save(); // First, or other tabs would see a reply that was cut off.
    this.#controller = null;
    announceEnd(this.id);
    this.#host.changed(this);
  }

  async #receive(reply, model, onBegun) {
    const { record } = this;
    const { signal } = this.#controller;
    let isShown = false;
    try {
      for await (const progress of generate(reply, record.pathTo(reply.parent), model, signal)) {
        reply.room = roomOf(modelNamed(reply.model)); // The model may have been loaded only now.
        record.put(reply);
        if (hasBegun(reply) && !isShown) {
          isShown = true;
          record.shown = reply.id;
          onBegun?.();
          this.save();
        }
        this.view.drawReply(progress);
      }
    } catch (error) {
      if (signal.aborted) reply.end = "stopped";
      else if (error instanceof Refusal) {
        this.problem = { message: error.message, passing: error.type === "overloaded_error" };
      } else {
        noteOffline();
        this.problem = { message: "The server cannot be reached.", passing: true };
      }
    }
  }
}

// One conversation: its messages, their views and the reply in progress, which goes on out of sight.

import { Refusal, streamChat } from "./api.js";
import { firstAfter, firstToSend, toWire } from "./context.js";
import { element, report } from "./dom.js";
import { chosenModel, noteOffline } from "./models.js";
import { questionView } from "./question.js";
import { ReplyView } from "./reply.js";
import { writeChat, writeMessage } from "./store.js";

const SAVE_MS = 1000;
const TITLE_CHARACTERS = 80;

export class Conversation {
  node = element("div", { className: "turns" });
  messages = [];
  running = null; // The AbortController of the reply in progress.
  #views = [];
  #host;

  // `host.changed(this)` follows the start and the end of a turn. `host.giveBack` takes a refused message.
  constructor(id, messages, host) {
    this.id = id;
    this.#host = host;
    this.#replace(0, messages);
  }

  get title() {
    const text = this.messages[0]?.content.trim().slice(0, 1000).replace(/\s+/g, " ") ?? "";
    return [...text].slice(0, TITLE_CHARACTERS).join("") || "Image";
  }

  takes({ content, images }) {
    return !this.running && Boolean(content.trim() || images.length);
  }

  // Answers `question`, which takes the place of the messages from `index` on.
  async ask(question, index = this.messages.length) {
    if (!this.takes(question)) return;
    const model = chosenModel();
    const replaced = this.messages.slice(index);
    const history = [...this.messages.slice(0, index), question];
    // It is "cut" until it ends, so that one saved by a page which then closes is marked.
    const reply = { role: "assistant", content: "", reasoning: "", model: model?.name ?? "", end: "cut" };
    reply.skipped = firstToSend(history, model);
    const { signal } = (this.running = new AbortController());
    report("");
    this.#save(index, [question, reply]);
    const view = this.#views.at(-1);
    view.busy = true;
    this.#host.changed(this);
    const saving = setInterval(() => this.saveReply(), SAVE_MS);
    try {
      await this.#fit(history, reply, model, view);
    } catch (error) {
      if (signal.aborted) reply.end = "stopped";
      else if (error instanceof Refusal) report(error.message, error.type === "overloaded_error");
      else {
        noteOffline();
        report("The server cannot be reached.", true);
      }
    }
    clearInterval(saving);
    view.busy = false;
    if (reply.content || reply.reasoning || reply.usage) this.saveReply();
    else if (this.messages.length) {
      // Nothing came of the turn, so it is undone, and what was typed can be sent again.
      this.#save(index, replaced);
      if (question !== replaced[0]) this.#host.giveBack(question);
    }
    this.running = null;
    this.#host.changed(this);
  }

  saveReply() {
    if (this.running && this.messages.length) writeMessage(this.id, this.messages.length - 1, this.messages.at(-1));
  }

  redraw() {
    if (this.running) this.#views.at(-1)?.update();
  }

  // Stops, and writes nothing more.
  abandon() {
    this.running?.abort();
    this.#replace(0, []);
  }

  delete() {
    this.abandon();
    writeChat(this, 0);
  }

  // Leaves out old turns until the server takes the prompt.
  async #fit(history, reply, model, view) {
    for (;;) {
      try {
        const messages = history.slice(reply.skipped).map(toWire);
        return await this.#stream({ model: reply.model, messages, ...model?.chat_sampling }, reply, view);
      } catch (error) {
        const start = firstAfter(error, history, reply.skipped);
        if (start === reply.skipped || reply.content || reply.reasoning) throw error;
        reply.skipped = start;
      }
    }
  }

  async #stream(body, reply, view) {
    let firstAt = 0;
    for await (const event of streamChat(body, this.running.signal)) {
      const [choice] = event.choices;
      reply.content += choice?.delta?.content ?? "";
      reply.reasoning += choice?.delta?.reasoning_content ?? "";
      if (choice?.finish_reason) reply.end = choice.finish_reason === "length" ? "length" : "stop";
      if (reply.content || reply.reasoning) firstAt ||= performance.now();
      if (event.usage) {
        const { prompt_tokens: prompt, completion_tokens: completion, prompt_tokens_details: details } = event.usage;
        const seconds = (performance.now() - firstAt) / 1000;
        reply.usage = { prompt, cached: details?.cached_tokens ?? 0, completion };
        if (completion > 1 && firstAt && seconds > 0) reply.rate = (completion - 1) / seconds;
      }
      view.progress = event.prompt_progress ?? view.progress;
      view.update();
    }
  }

  #save(start, messages) {
    this.#replace(start, messages);
    writeChat(this, start);
  }

  #replace(start, messages) {
    this.messages = [...this.messages.slice(0, start), ...messages];
    for (const { node } of this.#views.splice(start)) node.remove();
    messages.forEach((message, offset) => {
      const index = start + offset;
      const view =
        message.role === "user"
          ? questionView(message, (edited) => this.ask(edited, index))
          : new ReplyView(message, () => this.ask(this.messages[index - 1], index - 1));
      this.#views.push(view);
      this.node.append(view.node);
    });
  }
}

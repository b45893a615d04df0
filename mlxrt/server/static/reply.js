// One reply on the page, as it streams.

import { byId, element } from "./dom.js";
import { MarkdownView } from "./markdown.js";

const FOLLOW_WITHIN_PX = 80;

export class ReplyView {
  content = "";
  reasoning = "";
  #thoughts = element("div");
  #thinking = element("details", { hidden: true }, element("summary", {}, "Reasoning"), this.#thoughts);
  #answer = element("div", { className: "answer" });
  #markdown = new MarkdownView(this.#answer);
  #footer = element("footer");
  node = element("article", { className: "assistant" }, this.#thinking, this.#answer, this.#footer);
  #drawn = { content: 0, reasoning: 0 };
  #frame = 0;
  #firstAt = 0;
  #usage = null;
  #wasCut = false;

  constructor() {
    this.node.setAttribute("aria-busy", "true"); // Screen readers wait for the whole reply.
  }

  take({ choices: [choice], usage }) {
    this.content += choice?.delta?.content ?? "";
    this.reasoning += choice?.delta?.reasoning_content ?? "";
    this.#wasCut ||= choice?.finish_reason === "length";
    this.#usage = usage ?? this.#usage;
    if (this.content || this.reasoning) this.#firstAt ||= performance.now();
    this.#frame ||= requestAnimationFrame(() => this.#draw());
  }

  finish(wasStopped) {
    const facts = [];
    if (this.#usage) {
      const { completion_tokens: count, prompt_tokens: prompt, prompt_tokens_details: details } = this.#usage;
      const seconds = (performance.now() - this.#firstAt) / 1000;
      facts.push(`${count} tokens`);
      if (count > 1 && this.#firstAt && seconds > 0) facts.push(`${((count - 1) / seconds).toFixed(1)} tok/s`);
      facts.push(`${details?.cached_tokens ?? 0} of ${prompt} prompt tokens cached`);
    }
    if (this.#wasCut) facts.push("cut at the token limit");
    if (wasStopped) facts.push("Stopped");
    cancelAnimationFrame(this.#frame);
    this.#draw(facts.join(" · "));
    this.node.setAttribute("aria-busy", "false");
  }

  #draw(footer = "") {
    const scroller = byId("scroller");
    const follows = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < FOLLOW_WITHIN_PX;
    const thoughts = this.reasoning.slice(this.#drawn.reasoning);
    const text = this.content.slice(this.#drawn.content);
    if (thoughts) this.#thoughts.append(thoughts);
    if (text) this.#markdown.append(text);
    // Open while the model thinks and folded when it answers; in between it is the reader's.
    if (thoughts && !this.#drawn.reasoning) Object.assign(this.#thinking, { hidden: false, open: true });
    if (text && !this.#drawn.content) this.#thinking.open = false;
    this.#footer.textContent = footer;
    this.#drawn = { content: this.content.length, reasoning: this.reasoning.length };
    this.#frame = 0;
    if (follows) scroller.scrollTop = scroller.scrollHeight;
  }
}

// One reply on the page, drawn from its record as that grows.

import { action, byId, copier, element } from "./dom.js";
import { MarkdownView } from "./markdown.js";
import { shortName, stateOf } from "./models.js";

const FOLLOW_WITHIN_PX = 80;
const ENDS = { length: "cut at the token limit", stopped: "Stopped", cut: "Cut off before the end" };
const WAITS = {
  loading: "Loading the model",
  "not loaded": "Waiting for the model",
  "not responding": "The server is not responding",
  stalled: "The engine is making no progress",
};

const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

function facts({ usage, rate, end }) {
  return [
    usage && count(usage.completion, "token"),
    rate && `${rate.toFixed(1)} tok/s`,
    usage && `${usage.cached.toLocaleString("en")} of ${count(usage.prompt, "prompt token")} cached`,
    ENDS[end],
  ].filter(Boolean).join(" · ");
}

// `processed` counts the cached tokens too, which took no time.
function reading({ total, cache, processed, time_ms: elapsed }) {
  const seconds = Math.round(((total - processed) * elapsed) / (processed - cache) / 1000);
  const left = seconds > 1 && seconds < Infinity ? `, about ${seconds} s left` : "";
  return `Reading the prompt: ${processed.toLocaleString("en")} of ${count(total, "token")}${left}`;
}

export class ReplyView {
  progress = null; // The stream's latest `prompt_progress`.
  #record;
  #notice = element("p", { className: "notice" });
  #author = element("div", { className: "author" });
  #thoughts = element("div");
  #thinking = element("details", { hidden: true }, element("summary", {}, "Reasoning"), this.#thoughts);
  #answer = element("div", { className: "answer" });
  #markdown = new MarkdownView(this.#answer);
  #bar = element("progress", { hidden: true, ariaLabel: "Prompt read" });
  #footer = element("footer");
  #drawn = { content: 0, reasoning: 0 };
  #frame = 0;

  constructor(record, regenerate) {
    this.#record = record;
    const again = action("Regenerate", regenerate);
    again.classList.add("again", "changes");
    const actions = element("div", { className: "actions" }, copier(() => record.content || record.reasoning), again);
    const parts = [this.#notice, this.#author, this.#thinking, this.#answer, this.#bar, this.#footer, actions];
    this.node = element("article", { className: "assistant" }, ...parts);
    this.#draw();
  }

  // Screen readers wait for the whole reply.
  set busy(busy) {
    this.node.ariaBusy = String(busy);
    this.#follow();
  }

  update() {
    this.#frame ||= requestAnimationFrame(() => this.#follow());
  }

  #follow() {
    const scroller = byId("scroller");
    const follows = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < FOLLOW_WITHIN_PX;
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    this.#draw();
    // Scrolling would pull a button away between the press and the release.
    if (follows && this.node.isConnected && !scroller.matches(":active")) scroller.scrollTop = scroller.scrollHeight;
  }

  #draw() {
    const { content, reasoning, model, skipped } = this.#record;
    const thoughts = reasoning.slice(this.#drawn.reasoning);
    const text = content.slice(this.#drawn.content);
    if (thoughts) this.#thoughts.append(thoughts);
    if (text) this.#markdown.append(text);
    // Open while the model thinks and folded when it answers; in between it is the reader's.
    if (thoughts && !this.#drawn.reasoning) Object.assign(this.#thinking, { hidden: false, open: true });
    if (text && !this.#drawn.content) this.#thinking.open = false;
    this.#drawn = { content: content.length, reasoning: reasoning.length };
    Object.assign(this.#author, { textContent: shortName(model), title: model });
    const turns = skipped > 2 ? `${skipped / 2} oldest turns were` : "oldest turn was";
    this.#notice.textContent = skipped ? `The ${turns} left out, to fit the model's context.` : "";
    this.#drawStatus();
  }

  #drawStatus() {
    const { content, reasoning, model } = this.#record;
    const busy = this.node.ariaBusy === "true";
    const progress = busy && !content && !reasoning && this.progress;
    this.#bar.hidden = !progress;
    if (progress) Object.assign(this.#bar, { max: progress.total, value: progress.processed });
    if (busy) this.#footer.textContent = WAITS[stateOf(model)] ?? (progress ? reading(progress) : "");
    else this.#footer.textContent = facts(this.#record);
    this.#footer.classList.toggle("cut", !busy && this.#record.end === "cut");
  }
}

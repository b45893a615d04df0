// One reply on the page, drawn from its record as that grows.

import { action, copier, element, write } from "./dom.js";
import { MarkdownView } from "./markdown.js";
import { shortName, stateOf } from "./models.js";

const ENDS = {
  length: "cut at the token limit",
  repeated: "ended, as it kept repeating itself",
  stopped: "Stopped",
  cut: "Cut off before the end",
};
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

  constructor(record, versions, conversation) {
    this.#record = record;
    const copy = copier(() => record.content || record.reasoning);
    const again = action("Regenerate", () => conversation.regenerate(record));
    again.classList.add("again", "changes");
    const actions = element("div", { className: "actions" }, versions, copy, again);
    const parts = [this.#notice, this.#author, this.#thinking, this.#answer, this.#bar, this.#footer, actions];
    this.node = element("article", { className: "assistant" }, ...parts);
  }

  draw(busy) {
    this.node.ariaBusy = String(busy); // Screen readers wait for the whole reply.
    const { content, reasoning, model, skipped } = this.#record;
    const thoughts = reasoning.slice(this.#drawn.reasoning);
    const text = content.slice(this.#drawn.content);
    if (thoughts) this.#thoughts.append(thoughts);
    if (text) this.#markdown.append(text);
    // Open while the model thinks and folded when it answers; in between it is the reader's.
    if (thoughts && !this.#drawn.reasoning) Object.assign(this.#thinking, { hidden: false, open: true });
    if (text && !this.#drawn.content) this.#thinking.open = false;
    this.#drawn.content += text.length;
    this.#drawn.reasoning += thoughts.length;
    this.#author.title = model;
    write(this.#author, shortName(model));
    const turns = skipped > 2 ? `${skipped / 2} oldest turns were` : "oldest turn was";
    write(this.#notice, skipped ? `The ${turns} left out, to fit the model's context.` : "");
    this.#drawStatus(busy);
  }

  #drawStatus(busy) {
    const { content, reasoning, model } = this.#record;
    const progress = busy && !content && !reasoning && this.progress;
    this.#bar.hidden = !progress;
    if (progress) Object.assign(this.#bar, { max: progress.total, value: progress.processed });
    if (busy) write(this.#footer, WAITS[stateOf(model)] ?? (progress ? reading(progress) : ""));
    else write(this.#footer, facts(this.#record));
    this.#footer.classList.toggle("cut", !busy && this.#record.end === "cut");
  }
}

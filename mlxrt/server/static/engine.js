// The live view of the engine, drawn from `/stats`.

import { byId, element } from "./dom.js";

const STEPS_SHOWN = 64;
const RATE_WINDOW_MS = 2000;
let samples = [];

const all = (selector) => document.querySelectorAll(selector);
const percent = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : "–");

function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

function rate(name, tokens) {
  const now = performance.now();
  const isRecent = (old) => old.name === name && old.tokens <= tokens && now - old.at < RATE_WINDOW_MS;
  samples = [...samples.filter(isRecent), { name, tokens, at: now }];
  const [oldest] = samples;
  return now > oldest.at ? ((1000 * (tokens - oldest.tokens)) / (now - oldest.at)).toFixed(1) : "–";
}

// Each lane has its own scale: one prefill chunk would dwarf every decode row.
function drawSteps(steps) {
  for (const lane of all(".bars")) {
    const values = steps.map((step) => step[lane.dataset.field]);
    const peak = Math.max(0, ...values);
    const bars = values.map((value, index) => {
      const bar = element("i", { title: `Step ${steps[index].index}: ${value}` });
      bar.style.height = value ? `${Math.max(6, (100 * value) / Math.max(peak, 4))}%` : "0";
      return bar;
    });
    lane.replaceChildren(...bars);
    const caption = steps.length ? `last ${values.at(-1)} · peak ${peak}` : "";
    lane.parentElement.querySelector("span").textContent = caption;
  }
  const seconds = steps.reduce((sum, step) => sum + step.seconds, 0) / steps.length;
  byId("step-time").textContent = steps.length ? `${(1000 * seconds).toFixed(1)} ms each` : "";
}

function drawMemory(stats) {
  for (const part of all("#meter i")) {
    const bytes = stats?.[part.dataset.field];
    part.style.width = bytes ? `${Math.max(1, (100 * bytes) / stats.memory_limit)}%` : "0";
  }
  for (const cell of all("#legend dd")) cell.textContent = stats ? size(stats[cell.dataset.field]) : "–";
  const used = stats && stats.weight_bytes + stats.kv_bytes + stats.prefix_bytes;
  byId("memory").textContent = stats ? `${size(used)} of ${size(stats.memory_limit)}` : "";
  byId("pressure").hidden = (stats?.memory_pressure ?? "normal") === "normal";
}

// `model` is an entry of `/stats`, or undefined when the server does not answer.
export function drawEngine(model, state) {
  const stats = model?.stats;
  byId("state").textContent = byId("state").dataset.state = state;
  byId("rate").textContent = stats ? rate(model.name, stats.completion_tokens) : "–";
  byId("requests").textContent = stats ? `${stats.running} / ${stats.waiting}` : "–";
  byId("hits").textContent = percent(stats?.cached_tokens, stats?.prompt_tokens);
  byId("accepted").textContent = percent(stats?.accepted, stats?.proposed);
  drawSteps(stats?.recent.slice(-STEPS_SHOWN) ?? []);
  drawMemory(stats);
}

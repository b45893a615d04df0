// The served models: which is chosen, and what state it is in, as `/stats` last told.

import { repliesInProgress } from "./answering.js";
import { request } from "./api.js";
import { byId, report } from "./dom.js";
import { drawEngine } from "./engine.js";

const POLL_MS = 500;
const PATIENCE_MS = 3000;
const STALL_SECONDS = 120; // As for `/health`.
const select = byId("model");
let models = [];
let silence = null; // Why the last poll got no answer.
let wanted = null;

export const modelNamed = (name) => models.find((model) => model.name === name);
export const chosenModel = () => modelNamed(select.value);

// As few of a name's last parts as tell it from the others.
export function shortName(name) {
  const parts = name.split("/");
  const isShared = (end) => models.some((other) => other.name !== name && `/${other.name}`.endsWith(`/${end}`));
  return parts.map((_, index) => parts.slice(index).join("/")).findLast((end) => !isShared(end)) ?? name;
}

export function stateOf(name) {
  const { stats, loading } = modelNamed(name) ?? {};
  if (silence) return silence;
  if (!stats) return loading ? "loading" : "not loaded";
  if (stats.failure) return "failed";
  if (stats.seconds_since_progress > STALL_SECONDS) return "stalled";
  // The engine does not count a request while its images are being read. Adapters share their model's stats.
  const isAsked = repliesInProgress().some(({ model }) => modelNamed(model)?.stats === stats);
  return stats.running || stats.waiting || isAsked ? "running" : "idle";
}

// Chooses a model if it is served, now or when the list arrives.
export function choose(name) {
  if (name === wanted && name === select.value) return;
  wanted = name;
  if (modelNamed(name)) select.value = name;
  draw();
}

function draw() {
  const model = chosenModel();
  const settings = Object.entries(model?.chat_sampling ?? {});
  byId("sampling").textContent = settings.map((setting) => setting.join("\u00a0")).join(" · ");
  byId("attach").hidden = !model?.vision;
  select.title = select.value;
  drawEngine(silence ? undefined : model, stateOf(select.value));
}

function offer() {
  const names = models.map(({ name }) => name);
  if (names.join("\n") === [...select.options].map(({ value }) => value).join("\n")) return;
  const usual = models.find((model) => model.default) ?? models.find(({ loaded }) => loaded) ?? models[0];
  const chosen = modelNamed(wanted) ?? chosenModel() ?? usual;
  select.replaceChildren(...names.map((name) => new Option(shortName(name), name, false, name === chosen.name)));
}

const variantsOf = ({ adapters = [], personas = [] }) => [...adapters.map((name) => ({ name })), ...personas];

async function refresh() {
  try {
    const served = (await (await request("stats", {}, PATIENCE_MS)).json()).models;
    models = served
      .filter(({ task }) => task !== "embed" && task !== "rerank")
      .flatMap((model) => [model, ...variantsOf(model).map((variant) => ({ ...model, ...variant }))]);
    if (silence && byId("problem").matches(".passing")) report("");
    silence = null;
    offer();
  } catch (error) {
    silence = error.name === "TimeoutError" ? "not responding" : "offline";
  }
  draw();
}

// A request that could not connect knows it before the next poll does.
export function noteOffline() {
  silence = "offline";
  draw();
}

export async function poll(onNews) {
  if (!document.hidden) await refresh().then(onNews);
  setTimeout(poll, POLL_MS, onNews);
}

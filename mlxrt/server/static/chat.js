// The conversation: composing, sending and stopping.

import { request, streamChat } from "./api.js";
import { byId, element } from "./dom.js";
import { drawEngine } from "./engine.js";
import { ReplyView } from "./reply.js";

const POLL_MS = 500;
const input = byId("message");
let messages = [];
let images = []; // Data URLs for the next message.
let models = [];
let running = null; // The AbortController of the reply in progress.

const report = (problem) => (byId("problem").textContent = problem);
const chosenModel = () => models.find(({ name }) => name === byId("model").value);
const picture = (url) => element("img", { src: url, alt: "Attached image" });

function compose(text, urls) {
  input.value = text;
  images = urls;
  const remover = (url, index) => {
    const onclick = () => {
      compose(input.value, images.toSpliced(index, 1));
      input.focus();
    };
    return element("button", { type: "button", ariaLabel: "Remove image", onclick }, picture(url));
  };
  byId("attachments").replaceChildren(...urls.map(remover));
  fitInput();
}

function fitInput() {
  input.style.height = "auto";
  input.style.height = `${input.scrollHeight}px`;
}

function attach(files) {
  if (!chosenModel()?.vision) return report("This model cannot see images.");
  for (const file of files) {
    const reader = new FileReader();
    reader.onload = () => compose(input.value, [...images, reader.result]);
    reader.onerror = () => report(`Could not read ${file.name}.`);
    reader.readAsDataURL(file);
  }
  input.focus();
}

function setRunning(controller) {
  running = controller;
  if (document.activeElement.matches("#send, #stop")) input.focus();
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
}

async function send() {
  const [text, urls, history] = [input.value, images, messages];
  if (running || !(text.trim() || urls.length)) return;
  const parts = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  const message = { role: "user", content: urls.length ? [...parts, { type: "text", text }] : text };
  const bubble = element("article", { className: "user" }, ...urls.map(picture), element("p", {}, text));
  const reply = new ReplyView();
  report("");
  compose("", []);
  byId("log").append(bubble, reply.node);
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
  setRunning(new AbortController());
  try {
    const body = { model: byId("model").value, messages: [...history, message] };
    for await (const event of streamChat(body, running.signal)) reply.take(event);
  } catch (error) {
    if (!running.signal.aborted) {
      report(error instanceof TypeError ? "The server cannot be reached." : error.message);
    }
    if (!reply.content && !reply.reasoning) {
      // Nothing came of the turn, so it goes back to be edited and sent again.
      bubble.remove();
      reply.node.remove();
      if (history === messages) compose([text, input.value].join("\n").trim(), [...urls, ...images]);
      return setRunning(null);
    }
  }
  const thoughts = reply.reasoning && { reasoning_content: reply.reasoning };
  history.push(message, { role: "assistant", content: reply.content, ...thoughts });
  reply.finish(running.signal.aborted);
  setRunning(null);
}

function startAfresh() {
  running?.abort();
  messages = [];
  byId("log").replaceChildren();
  report("");
  input.focus();
}

function showModel() {
  byId("attach").hidden = !chosenModel()?.vision;
  drawEngine(chosenModel());
}

async function poll() {
  try {
    if (!document.hidden) {
      ({ models } = await (await request("stats")).json());
      offerModels();
      showModel();
    }
  } catch {
    drawEngine(undefined);
  }
  setTimeout(poll, POLL_MS);
}

function offerModels() {
  const select = byId("model");
  const names = models.map(({ name }) => name);
  if (names.join("\n") === [...select.options].map(({ value }) => value).join("\n")) return;
  const chosen = chosenModel() ?? models.find(({ loaded }) => loaded) ?? models[0];
  select.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen.name)));
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
input.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
input.oninput = fitInput;
input.onpaste = (event) => {
  const files = [...event.clipboardData.files].filter(({ type }) => type.startsWith("image/"));
  // Office programs copy a picture of the text along with the text itself.
  if (!files.length || event.clipboardData.types.includes("text/rtf")) return;
  event.preventDefault();
  attach(files);
};
byId("files").onchange = ({ target }) => {
  attach([...target.files]);
  target.value = "";
};
byId("attach").onclick = () => byId("files").click();
byId("stop").onclick = () => running?.abort();
byId("new").onclick = startAfresh;
byId("model").onchange = showModel;
document.onkeydown = ({ key }) => void (key === "Escape" && running?.abort());
poll();

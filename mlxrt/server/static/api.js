// Requests to the server that sent this page.

import { byId } from "./dom.js";

const KEY = "mlxrt.v1.key";
let asking = null;

// An answer from the server, as opposed to none.
export class Refusal extends Error {
  constructor({ message, type, code }) {
    super(message);
    Object.assign(this, { type, code });
  }
}

// Requests that are refused together share one dialog.
function askForKey(wasWrong) {
  asking ??= new Promise((resolve) => {
    const dialog = byId("key-dialog");
    if (wasWrong) byId("key-note").textContent = "That key was refused. Try again.";
    byId("key").value = "";
    dialog.onclose = () => asking && !dialog.open && dialog.showModal(); // Nothing works without it.
    byId("key-form").onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem(KEY, byId("key").value.trim());
      asking = null;
      dialog.close();
      resolve();
    };
    dialog.showModal();
  });
  return asking;
}

// `patience`, in milliseconds, leaves out the time that the user takes to give a key.
export async function request(path, options, patience) {
  for (;;) {
    const key = sessionStorage.getItem(KEY);
    const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
    const signal = patience ? AbortSignal.timeout(patience) : options.signal;
    const response = await fetch(path, { ...options, headers, signal });
    if (response.ok) return response;
    if (response.status !== 401) {
      const body = await response.json().catch(() => ({}));
      throw new Refusal(body.error ?? { message: `The server answered ${response.status}.` });
    }
    if (key === sessionStorage.getItem(KEY)) await askForKey(Boolean(key));
  }
}

export async function* streamChat(body, signal) {
  const response = await request("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...body, stream: true, return_progress: true, stream_options: { include_usage: true } }),
    signal,
  });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (pending + read.value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Refusal(event.error);
      yield event;
    }
  }
  throw new Error("The connection closed before the reply ended.");
}

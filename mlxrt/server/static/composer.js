// The message box and its images. What is in it is kept, whichever chat is open.

import { byId, element, fit, picture, report, submits } from "./dom.js";
import { chosenModel } from "./models.js";
import { recall, remember } from "./store.js";

const input = byId("message");
let images = []; // Data URLs.

export const draft = () => ({ role: "user", content: input.value, images });

export function compose(text, urls) {
  const remover = (url, index) => {
    const onclick = () => {
      compose(input.value, images.toSpliced(index, 1));
      input.focus();
    };
    return element("button", { type: "button", ariaLabel: "Remove image", onclick }, picture(url));
  };
  input.value = text;
  images = urls;
  byId("attachments").replaceChildren(...urls.map(remover));
  remember("images", images);
  input.oninput();
}

// Puts a message before whatever has been typed since.
export function giveBack({ content, images: urls }) {
  compose([content, input.value].filter(Boolean).join("\n"), [...urls, ...images]);
}

export async function restoreDraft() {
  const [content = "", urls = []] = await Promise.all([recall("draft"), recall("images")]);
  giveBack({ content, images: urls });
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

input.oninput = () => {
  fit(input);
  remember("draft", input.value);
};
input.onkeydown = (event) => {
  if (!submits(event)) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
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

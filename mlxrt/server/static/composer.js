// The message box and its images, which show the open chat's draft.

import { byId, element, fill, picture, report, submits } from "./dom.js";
import { chosenModel } from "./models.js";

const input = byId("message");
let conversation = null; // Until the first chat is open.
let drawnImages = [];

export function drawComposer(open) {
  conversation = open;
  const { content, images } = conversation.record.draft;
  fill(input, content);
  if (images.length !== drawnImages.length || images.some((url, index) => url !== drawnImages[index])) {
    byId("attachments").replaceChildren(...images.map(remover));
    drawnImages = images;
  }
}

function remover(url, index) {
  const onclick = () => {
    conversation.setImages(drawnImages.toSpliced(index, 1));
    input.focus();
  };
  return element("button", { type: "button", ariaLabel: "Remove image", onclick }, picture(url));
}

function attach(files) {
  if (!chosenModel()?.vision) return report("This model cannot see images.");
  const owner = conversation; // Another chat may be open by the time a file is read.
  for (const file of files) {
    const reader = new FileReader();
    reader.onload = () => owner.setImages([...owner.record.draft.images, reader.result]);
    reader.onerror = () => report(`Could not read ${file.name}.`);
    reader.readAsDataURL(file);
  }
  input.focus();
}

input.oninput = () => conversation?.type(input.value);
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
byId("composer").onsubmit = (event) => {
  event.preventDefault();
  conversation?.send();
};
byId("files").onchange = ({ target }) => {
  attach([...target.files]);
  target.value = "";
};
byId("attach").onclick = () => byId("files").click();

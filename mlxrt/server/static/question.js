// One of the user's messages on the page, and its editor.

import { action, copier, element, fill, picture, submits } from "./dom.js";

export class QuestionView {
  node = element("article", { className: "user" });
  #box = element("textarea", { rows: 1, ariaLabel: "Edited message" });
  #parts;
  #editor;

  constructor(question, versions, conversation) {
    const { content, images } = question;
    const edit = action("Edit", () => {
      conversation.edit(question, content);
      this.#box.focus();
    });
    edit.classList.add("changes");
    const close = () => {
      conversation.edit(question, null);
      edit.focus();
    };
    const bubble = element("div", { className: "bubble" }, ...images.map(picture), element("p", {}, content));
    this.#parts = [bubble, element("div", { className: "actions" }, versions, copier(() => content), edit)];

    const tools = [
      element("span", { className: "note" }, "The chat so far is kept as an earlier version."),
      element("button", { type: "button", onclick: close }, "Cancel"),
      element("button", { className: "primary changes" }, "Send again"),
    ];
    this.#editor = element("form", { className: "box" }, this.#box, element("div", { className: "tools" }, ...tools));
    this.#editor.onsubmit = (event) => {
      event.preventDefault();
      conversation.sendEdit(question);
    };
    this.#box.oninput = () => conversation.edit(question, this.#box.value);
    this.#box.onkeydown = (event) => {
      if (event.key === "Escape" && !event.isComposing) close();
      else if (submits(event)) this.#editor.requestSubmit();
      else return;
      event.preventDefault();
    };
  }

  // `edited` is the editor's text, or null if it is closed.
  draw(edited) {
    const parts = edited === null ? this.#parts : [this.#editor];
    if (this.node.firstChild !== parts[0]) this.node.replaceChildren(...parts);
    if (edited !== null) fill(this.#box, edited);
  }
}

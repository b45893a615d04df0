// One of the user's messages on the page, and its editor.

import { action, copier, element, fit, picture, submits } from "./dom.js";

export function questionView({ content, images }, resend) {
  const edit = action("Edit", openEditor);
  edit.classList.add("changes");
  const bubble = element("div", { className: "bubble" }, ...images.map(picture), element("p", {}, content));
  const parts = [bubble, element("div", { className: "actions" }, copier(() => content), edit)];
  const node = element("article", { className: "user" }, ...parts);

  function close() {
    node.replaceChildren(...parts);
    edit.focus();
  }

  function openEditor() {
    const box = element("textarea", { value: content, rows: 1, ariaLabel: "Edited message", oninput: () => fit(box) });
    const tools = [
      element("span", { className: "note" }, "This replaces all that follows."),
      element("button", { type: "button", onclick: close }, "Cancel"),
      element("button", { className: "primary changes" }, "Send again"),
    ];
    const form = element("form", { className: "box" }, box, element("div", { className: "tools" }, ...tools));
    form.onsubmit = (event) => {
      event.preventDefault();
      resend({ role: "user", content: box.value, images });
    };
    box.onkeydown = (event) => {
      if (event.key === "Escape") close();
      else if (submits(event)) form.requestSubmit();
      else return;
      event.preventDefault();
    };
    node.replaceChildren(form);
    fit(box);
    box.focus();
  }

  return { node };
}

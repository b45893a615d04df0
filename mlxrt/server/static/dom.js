// Building elements. A string child always becomes a text node.

export const byId = (id) => document.getElementById(id);

// `crypto.randomUUID` needs a secure context.
export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Text that is set again, though unchanged, loses its selection, and screen readers repeat it.
export function write(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export const picture = (url) => element("img", { src: url, alt: "Attached image" });

// Shows a problem above the message box. One that is `passing` goes when the server answers again.
export function report(problem, passing = false) {
  byId("problem").textContent = problem;
  byId("problem").classList.toggle("passing", passing);
}

// The style sheet draws the label, so that it is no part of any text that the reader selects.
export const action = (ariaLabel, onclick) =>
  element("button", { type: "button", className: "action", ariaLabel, onclick });

export function copier(text, label = "Copy") {
  const button = action(label, async () => {
    button.ariaLabel = await copy(text()).then(() => "Copied", () => "Could not copy");
    setTimeout(() => (button.ariaLabel = label), 1500);
  });
  return button;
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Over plain HTTP from another machine, browsers offer only the older way.
  const [box, focused] = [element("textarea", { value: text, readOnly: true }), document.activeElement];
  focused.after(box);
  box.select();
  const copied = document.execCommand("copy");
  box.remove();
  focused.focus();
  if (!copied) throw new Error("The browser refused to copy.");
}

// Enter submits, but not with Shift, nor while it confirms an input method's choice.
export const submits = (event) => event.key === "Enter" && !event.shiftKey && !event.isComposing;

// Gives a text box its text, and the height for it.
export function fill(box, text) {
  if (box.value !== text) box.value = text; // Setting it would end an input method's composition.
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
}

// Markdown's tokens to DOM nodes. No string is ever parsed as HTML, and an image becomes a link.

import { copier, element } from "./dom.js";
import { patch } from "./patch.js";
import { parse } from "./syntax.js";

function link(href, ...children) {
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, ...children);
}

function codeBlock({ content, info }) {
  const code = element("code", {}, content.replace(/\n$/, ""));
  const copy = copier(() => code.textContent, "Copy code"); // The code may grow after this.
  const caption = element("div", { className: "language" }, info.trim(), copy);
  return element("div", { className: "code" }, caption, element("pre", { tabIndex: 0 }, code));
}

// Macros, or a count of columns, let a few characters keep the typesetter busy for minutes.
const COSTLY = /\\([egx]?def|(future)?let|[a-z]*command)(?![a-z])|\\begin\s*\{align(ed)?at\*?\}(?!\{\d\d?\})/;

function formula({ content, markup, meta: { displayMode } }) {
  const asWritten = element("span", { className: "source" }, markup);
  if (COSTLY.test(content)) return asWritten;
  const node = element("span", { className: displayMode ? "formula display" : "formula" });
  try {
    temml.render(content, node, { displayMode, throwOnError: true, maxSize: [20, 200] });
  } catch {
    return asWritten;
  }
  // `\label` and `\ref` would let a reply take one of the page's ids, or link to one.
  for (const part of node.querySelectorAll("[id], [href]")) {
    part.removeAttribute("id");
    part.removeAttribute("href");
  }
  return node;
}

const LEAVES = {
  code_block: codeBlock,
  code_inline: ({ content }) => element("code", {}, content),
  fence: codeBlock,
  formula,
  hardbreak: () => "\n",
  hr: () => element("hr"),
  image: (token) => link(token.attrGet("src"), token.content || token.attrGet("src")),
  inline: ({ children }) => build(children),
  softbreak: () => "\n",
};

function container(token) {
  if (token.tag === "a") return link(token.attrGet("href"));
  // The page's own headings are the first two levels.
  const node = element(token.tag.replace(/(?<=^h)\d/, (level) => Math.min(Number(level) + 2, 6)));
  if (token.attrGet("start") !== null) node.start = token.attrGet("start");
  if (token.attrGet("style")) node.style.textAlign = token.attrGet("style").split(":")[1];
  return node;
}

function build(tokens) {
  const open = [document.createDocumentFragment()];
  for (const token of tokens) {
    if (token.nesting < 0) open.pop();
    else if (token.nesting > 0) open.push(open.at(-1).appendChild(container(token)));
    else open.at(-1).append(LEAVES[token.type]?.(token) ?? token.content);
  }
  return open[0];
}

// Draws a growing text. A block is settled once an empty line and two more blocks have followed it.
export class MarkdownView {
  #root;
  #source = "";
  #open = [];

  constructor(root) {
    this.#root = root;
  }

  append(text) {
    this.#source += text.replaceAll("\r", "");
    const lines = this.#source.split("\n");
    const tokens = parse(this.#source);
    const starts = tokens.filter(({ level, map }) => level === 0 && map);
    const first = starts.slice(0, -1).findLast(({ map }) => lines[map[0] - 1] === "");
    const cut = first ? tokens.indexOf(first) : 0;
    const settled = [...build(tokens.slice(0, cut)).childNodes];
    const open = [...build(tokens.slice(cut)).childNodes];
    this.#open = patch(this.#root, this.#open, [...settled, ...open]).slice(settled.length);
    this.#source = lines.slice(first?.map[0] ?? 0).join("\n");
  }
}

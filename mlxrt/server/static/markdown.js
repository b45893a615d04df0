// Markdown to DOM nodes. HTML in the source stays text, and an image becomes a link.

import { element } from "./dom.js";

const MAX_DEPTH = 8;
const FENCE = /^\s*(`{3,}|~{3,})([^`]*)$/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: ?\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
// Spans are bounded, so a line of unmatched markers costs linear time.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[!-\/:-@[-`{-~])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,999}?)\k<ticks>/,
    /!?\[(?<label>[^\]]{0,999})\]\((?<address>(?:https?:\/\/|mailto:)[^\s)]{1,999})\)/,
    /(?<stars>\*\*|\b__)(?<strong>\S(?:.{0,999}?\S)??)\k<stars>(?!\*)/,
    /(?<!\w)(?<star>[*_])(?<em>[^\s*_](?:.{0,999}?[^\s*_])??)\k<star>(?![\w*])/,
    /~~(?<del>\S.{0,999}?)~~/,
  ].map((pattern) => pattern.source).join("|"),
  "g",
);

function inline(text, depth = 0) {
  const nodes = [];
  let end = 0;
  for (const match of depth < MAX_DEPTH ? text.matchAll(INLINE) : []) {
    nodes.push(text.slice(end, match.index), span(match.groups, depth + 1));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

function span({ escaped, code, label, address, ...styles }, depth) {
  if (escaped) return escaped;
  if (code) return element("code", {}, code);
  if (address) {
    const link = { href: address, title: address, target: "_blank", rel: "noopener noreferrer" };
    return element("a", link, ...inline(label || address, depth));
  }
  const tag = ["strong", "em", "del"].find((name) => styles[name]);
  return element(tag, {}, ...inline(styles[tag], depth));
}

// The index of the first line after `start` that `belongs` refuses.
function extent(lines, start, belongs) {
  let end = start + 1;
  while (end < lines.length && belongs(lines[end], end)) end++;
  return end;
}

function codeBlock(lines, start) {
  const [, fence, language] = lines[start].match(FENCE);
  const closes = (line) => line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim());
  const end = extent(lines, start, (line) => !closes(line));
  const code = element("code", {}, lines.slice(start + 1, end).join("\n"));
  const caption = element("div", { className: "language" }, language.trim());
  const block = element("div", { className: "code" }, caption, element("pre", { tabIndex: 0 }, code));
  return [block, end + 1];
}

function list(lines, start, depth) {
  const [, indent, first] = lines[start].match(ITEM);
  const node = first ? element("ol", { start: Number(first) }) : element("ul");
  const isInside = (line) => !line.trim() || line.search(/\S/) > indent.length + 1;
  let item;
  while ((item = lines[start]?.match(ITEM)) && !item[2] === !first) {
    const end = extent(lines, start, isInside);
    const margin = new RegExp(`^ {0,${item[0].length}}`);
    const rest = lines.slice(start + 1, end).map((line) => line.replace(margin, ""));
    const body = [lines[start].slice(item[0].length), ...rest];
    node.append(element("li", {}, ...children(body, depth)));
    start = end;
  }
  return [node, start];
}

function table(lines, start) {
  const end = extent(lines, start, (line) => line.includes("|"));
  const row = (line, tag) => {
    const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
    return element("tr", {}, ...cells.map((cell) => element(tag, {}, ...inline(cell.trim()))));
  };
  const rows = lines.slice(start + 2, end).map((line) => row(line, "td"));
  return [element("table", {}, row(lines[start], "th"), ...rows), end];
}

const startsTable = (lines, at) => lines[at].includes("|") && TABLE_RULE.test(lines[at + 1] ?? "");

// The block that starts at a line, and the index of the line after it.
function block(lines, start, depth) {
  const line = lines[start];
  const heading = line.match(HEADING);
  if (FENCE.test(line)) return codeBlock(lines, start);
  if (heading) return [element(`h${Math.min(heading[1].length + 2, 6)}`, {}, ...inline(heading[2])), start + 1];
  if (RULE.test(line)) return [element("hr"), start + 1];
  if (depth < MAX_DEPTH && ITEM.test(line)) return list(lines, start, depth);
  if (depth < MAX_DEPTH && QUOTE.test(line)) {
    const end = extent(lines, start, (next) => QUOTE.test(next));
    const body = lines.slice(start, end).map((quoted) => quoted.replace(QUOTE, ""));
    return [element("blockquote", {}, ...children(body, depth)), end];
  }
  if (startsTable(lines, start)) return table(lines, start);
  const interrupts = (next) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((kind) => kind.test(next));
  const end = extent(lines, start, (next, at) => next.trim() && !interrupts(next) && !startsTable(lines, at));
  return [element("p", {}, ...inline(lines.slice(start, end).join("\n"))), end];
}

function blocks(lines, depth) {
  const found = [];
  for (let start = 0; start < lines.length; ) {
    const [node, end] = lines[start].trim() ? block(lines, start, depth) : [null, start + 1];
    if (node) found.push({ node, start });
    start = end;
  }
  return found;
}

const children = (lines, depth) => blocks(lines, depth + 1).map(({ node }) => node);

// Draws a growing text. Only the last two blocks can still change, so only they are rebuilt.
export class MarkdownView {
  #root;
  #source = "";
  #open = [];

  constructor(root) {
    this.#root = root;
  }

  append(text) {
    const lines = (this.#source + text.replaceAll("\r", "")).split("\n");
    const found = blocks(lines, 0);
    for (const { node } of this.#open) node.remove();
    for (const { node } of found) this.#root.append(node);
    this.#open = found.slice(-2);
    this.#source = lines.slice(this.#open[0]?.start ?? 0).join("\n");
  }
}

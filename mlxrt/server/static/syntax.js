// markdown-it, set up for what models write: formulas, and code and paths outside backticks.

const parser = markdownit({ html: false, linkify: true });
// A reference's definition would vanish, and an entity is HTML, which stays as written.
parser.disable(["reference", "entity"]);
parser.linkify.set({ fuzzyLink: false, fuzzyEmail: false }); // `setup.py` is no host.
parser.validateLink = (address) => /^(https?:\/\/|mailto:)/i.test(address);
parser.normalizeLinkText = (address) => address;

// Formulas are bounded, so that a text of unmatched openers costs linear time. Between single
// dollars they must hug their content, which tells them from prices and shell variables.
const FORMULA = new RegExp(
  [
    /\\\((?<inline>(?:\\[^(]|[^\\]){1,2000}?)\\\)/,
    /\\\[(?<display>(?:\\[^[]|[^\\]){1,4000}?)\\\]/,
    /\$\$(?<dollars>[^`]{1,4000}?)\$\$/,
    /(?<![\w$])\$(?![\s{])(?<dollar>(?:\\.|[^\\$`\n]){1,500})(?<!\s)\$(?![\w({])/,
    /(?<environment>\\begin\{(?<name>[a-z]+\*?)\}[^]{1,4000}?\\end\{\k<name>\})/,
  ].map((pattern) => pattern.source).join("|"),
  "y",
);
const FORMULA_LINES = 100;

function formulaAt(text, position) {
  FORMULA.lastIndex = position;
  const match = FORMULA.exec(text);
  if (!match) return null;
  const { inline, display, dollars, dollar, environment } = match.groups;
  const content = inline ?? display ?? dollars ?? dollar ?? environment;
  return { content, markup: match[0], meta: { displayMode: !(inline ?? dollar) } };
}

// In a sentence, `\[1\]` and `\[sic\]` are escaped brackets. A formula there shows one of these.
const SIGNS_OF_MATH = [
  /\\[a-zA-Z]{2}/, // a command
  /[=<>]/,
  /[\w)}] ?[+*^_] ?[\w({-]/, // an operator, between its operands
  /^\s+\S[^]*\s$/, // spaces inside both brackets
];

function isBracketedText({ content, markup }) {
  return markup.startsWith("\\[") && !SIGNS_OF_MATH.some((sign) => sign.test(content));
}

parser.inline.ruler.before("escape", "formula", (state, silent) => {
  const found = formulaAt(state.src, state.pos);
  if (!found || state.pos + found.markup.length > state.posMax) return false;
  if (isBracketedText(found)) return false;
  if (!silent) Object.assign(state.push("formula", "", 0), found);
  state.pos += found.markup.length;
  return true;
});

// A formula on lines of its own is taken whole, or its `-` and `=` lines would be lists and headings.
function formulaBlock(state, start, limit, silent) {
  const at = state.bMarks[start] + state.tShift[start];
  if (!/^(\$\$|\\\[|\\begin)/.test(state.src.slice(at, at + 6))) return false;
  let end = start + 1;
  while (end < Math.min(limit, start + FORMULA_LINES) && !state.isEmpty(end)) end++;
  const text = state.getLines(start, end, state.blkIndent, false).trimStart();
  const found = formulaAt(text, 0);
  if (!found || !/^ *(\n|$)/.test(text.slice(found.markup.length))) return false;
  if (silent) return true;
  state.line = start + found.markup.split("\n").length;
  Object.assign(state.push("formula", "", 0), found, { map: [start, state.line] });
  return true;
}
parser.block.ruler.before("table", "formula", formulaBlock, { alt: ["paragraph"] });

// A backslash escapes only what would be markup, and nothing in a Windows path or a regex.
parser.inline.ruler.before("escape", "backslash", (state, silent) => {
  const { src, pos } = state;
  if (src[pos] !== "\\") return false;
  const [before, after] = [src.slice(Math.max(0, pos - 200), pos), src.slice(pos, pos + 200)];
  const word = before.split(/\s/).at(-1) + after.split(/\s/)[0];
  const isLiteral = /\\[\p{L}\d]|^\.+\\/u.test(word) || /\b[A-Za-z]:\\.*$/.test(before + "\\");
  const isMarkup = /^\\[*_`#|$~<>[\]\n]/.test(after) || (/^\d+$/.test(before) && after[1] === ".");
  if (isMarkup && !isLiteral) return false;
  const [text] = after.match(/^\\[\\_]*/);
  if (!silent) state.pending += text;
  state.pos += text.length;
  return true;
});

// `x**2 + y**2`, `src/**/*.js` and `__init__` open no emphasis.
const OPERATOR = /(?<=[\w)\]])\*+[\w(-]|(?<=[/\\])\*+[/.]|__[a-z\d_]{1,40}__/y;
parser.inline.State = class extends parser.inline.State {
  scanDelims(start, canSplitWord) {
    const run = super.scanDelims(start, canSplitWord);
    OPERATOR.lastIndex = start;
    return OPERATOR.test(this.src) ? { ...run, can_open: false } : run;
  }
};

// In a table, a bar within code or a formula would split its cell and push the last one out.
// A noncharacter stands in for it while the text is parsed.
const BAR = "\ufdd0";
const SPAN = /`[^`]{1,500}`|\\\(.{1,500}?\\\)|\$(?![\s\d])[^$]{1,500}(?<!\s)\$(?!\w)/g;
const hideBars = (row) => row.replace(SPAN, (span) => span.replace(/(?<!\\)\|/g, BAR));

export function parse(text) {
  const tokens = parser.parse(text.replace(/^ *\|.*/gm, hideBars), {});
  for (const token of tokens.flatMap((token) => [token, ...(token.children ?? [])])) {
    token.content = token.content.replaceAll(BAR, "|");
    token.markup = token.markup.replaceAll(BAR, "|");
  }
  return tokens;
}

// Markdown's blocks. Each reader takes the lines and where to start, and gives a node and where it ended, or nothing.

import { copyButton } from "./clipboard.js";
import { el } from "./dom.js";
import { inline } from "./markdown-inline.js";

const MAX_DEPTH = 12;
const FENCE = /^( *)(`{3,}(?!.*`)|~{3,})(.*)$/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)$/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const DIVIDER_CELL = /^:?-+:?$/;

const indentOf = (line) => line.search(/[^ ]|$/);
const unindented = (line, most) => line.slice(Math.min(most, indentOf(line)));

function endOf(lines, start, belongs) {
  let end = start;
  while (end < lines.length && belongs(lines[end], end)) end++;
  return end;
}

export function codeBlock(text, caption = "") {
  const head = el(
    "figcaption",
    {},
    el("span", {}, caption),
    copyButton(() => text),
  );
  return el("figure", { className: "code-block" }, head, el("pre", { tabIndex: 0 }, el("code", {}, text)));
}

/** One that is not closed yet runs to the end, as it does while it streams. */
function fenced(lines, start) {
  const [, indent, fence, language] = lines[start].match(FENCE) ?? [];
  if (!fence) return null;
  const closes = (line) => line.trim().startsWith(fence) && !line.trim().replaceAll(fence[0], "");
  const end = endOf(lines, start + 1, (line) => !closes(line));
  const code = lines.slice(start + 1, end).map((line) => unindented(line, indent.length));
  return [codeBlock(code.join("\n"), language.trim()), end + 1];
}

function heading(lines, start) {
  const match = lines[start].match(HEADING);
  return match && [el(`h${Math.min(match[1].length + 1, 6)}`, {}, inline(match[2])), start + 1];
}

function rule(lines, start) {
  return RULE.test(lines[start]) && [el("hr"), start + 1];
}

function quote(lines, start, depth) {
  const end = endOf(lines, start, (line) => QUOTE.test(line));
  const inner = lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return end > start && [el("blockquote", {}, blocks(inner, depth + 1)), end];
}

function list(lines, start, depth) {
  const first = lines[start].match(ITEM);
  if (!first) return null;
  const items = [];
  let at = start;
  for (let match = first; match && !match[2] === !first[2]; match = lines[at]?.match(ITEM)) {
    const [marker, indent, number] = match;
    const end = endOf(lines, at + 1, (line) => !line.trim() || indentOf(line) > indent.length + 1);
    const rest = lines.slice(at + 1, end).map((line) => unindented(line, marker.length));
    const content = blocks([lines[at].slice(marker.length), ...rest], depth + 1);
    items.push(el("li", number ? { value: Number(number) } : {}, content));
    at = end;
  }
  return [el(first[2] ? "ol" : "ul", {}, items), at];
}

function cellsOf(line) {
  const inner = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return inner.split(/(?<!\\)\|/).map((cell) => cell.trim());
}

function startsTable(lines, at) {
  const divider = lines[at + 1] ?? "";
  return lines[at].includes("|") && divider.includes("|") && cellsOf(divider).every((cell) => DIVIDER_CELL.test(cell));
}

function table(lines, start) {
  if (!startsTable(lines, start)) return null;
  const end = endOf(lines, start + 2, (line) => line.includes("|"));
  const sides = cellsOf(lines[start + 1]).map((cell) =>
    !cell.endsWith(":") ? "" : cell[0] === ":" ? "centred" : "right",
  );
  const row = (line, tag) =>
    el(
      "tr",
      {},
      cellsOf(line).map((cell, i) => el(tag, { className: sides[i] ?? "" }, inline(cell))),
    );
  const body = el(
    "tbody",
    {},
    lines.slice(start + 2, end).map((line) => row(line, "td")),
  );
  return [el("div", { className: "wide" }, el("table", {}, el("thead", {}, row(lines[start], "th")), body)), end];
}

/** Many models start with one space. A deeper indent is kept, as it may be code. */
function paragraph(lines, start) {
  const opensBlock = (line, at) =>
    [FENCE, HEADING, RULE, QUOTE, ITEM].some((x) => x.test(line)) || startsTable(lines, at);
  const end = endOf(lines, start + 1, (line, at) => line.trim() && !opensBlock(line, at));
  return [
    el(
      "p",
      { dir: "auto" },
      inline(
        lines
          .slice(start, end)
          .join("\n")
          .replace(/^ (?! )/, ""),
      ),
    ),
    end,
  ];
}

const READERS = [fenced, heading, rule, quote, list, table, paragraph];

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [el("p", {}, lines.join("\n"))];
  const nodes = [];
  for (let at = 0; (at = endOf(lines, at, (line) => !line.trim())) < lines.length;) {
    const [node, end] = READERS.reduce((found, read) => found || read(lines, at, depth), null);
    nodes.push(node);
    at = end;
  }
  return nodes;
}

/** Blocks that have not changed stay in place, so that they can be selected while the rest streams. */
export function showMarkdown(container, text) {
  const fresh = blocks(text.split(/\r?\n/), 0);
  const shown = [...container.children];
  const same = endOf(fresh, 0, (node, at) => node.isEqualNode(shown[at] ?? null));
  shown.slice(same).forEach((node) => node.remove());
  container.append(...fresh.slice(same));
}

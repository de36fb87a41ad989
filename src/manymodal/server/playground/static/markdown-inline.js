// Markdown within a paragraph. What is not recognised stays as it was written, HTML included.

import { el } from "./dom.js";

const MAX_DEPTH = 8;
// Spans are bounded, so that a reply full of unclosed marks takes linear time.
const SPAN = new RegExp(
  [
    /\\(?<escaped>[\\`*_~|#<>!+.-])/,
    /(?<!`)(?<ticks>`{1,8})(?!`)(?<code>[^]{1,1000}?)(?<!`)\k<ticks>(?!`)/,
    /(?<image>!?)\[(?<label>[^[\]]{0,500})\]\((?<target>https?:\/\/(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "(?<title>[^"]{0,200})")?\)/,
    /(?<address>https?:\/\/(?:[^\s<>()"`]|\([^\s()]{0,200}\)){1,2000}(?<![.,;:!?'*_\]]))/,
    /(?<![\w*])(?<stars>\*{1,3})(?![\s*])(?<starred>[^]{1,1000}?)(?<![\s\\])(?<![^*]\*(?=\*(?!\*)))\k<stars>(?![\w*])/,
    /(?<!\w)(?<bars>_{1,3})(?![\s_])(?!\w+__(?!\w))(?<barred>[^]{1,1000}?)(?<![\s\\_])\k<bars>(?!\w)/,
    /~~(?!\s)(?<struck>[^]{1,1000}?)~~/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

/** Only an address that starts http:// or https:// gets here. */
function link(href, children, title) {
  return el("a", { href, title: title ?? href, target: "_blank", rel: "noopener noreferrer" }, children);
}

function emphasis(marks, children) {
  if (marks.length === 3) return el("strong", {}, el("em", {}, children));
  return el(marks.length === 2 ? "strong" : "em", {}, children);
}

function span({ escaped, code, image, label, target, title, address, stars, starred, bars, barred, struck }, depth) {
  if (escaped) return escaped;
  if (code) return el("code", {}, code);
  // Fetching a picture would tell its host whatever the model put in the address.
  if (image) return link(target, `Image: ${label || target}`, title);
  if (target) return link(target, label ? inline(label, depth + 1) : target, title);
  if (address) return link(address, address);
  if (struck) return el("del", {}, inline(struck, depth + 1));
  return emphasis(stars ?? bars, inline(starred ?? barred, depth + 1));
}

/** A list of nodes and strings. */
export function inline(text, depth = 0) {
  if (depth > MAX_DEPTH) return [text];
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(SPAN)) {
    nodes.push(text.slice(end, match.index), span(match.groups, depth));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

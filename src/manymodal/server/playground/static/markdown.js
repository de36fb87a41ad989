// Shows Markdown as it streams. The server parses it into nodes: strings, and [tag, attributes, ...children].

import { render } from "./api.js";
import { copyButton } from "./clipboard.js";
import { el, patch } from "./dom.js";

const MATHML = "http://www.w3.org/1998/Math/MathML";
const PAUSE_MS = 150;
const CHARACTERS_A_MS = 20;
const TAKES_MORE_TEXT = "p, h2, h3, h4, h5, h6, ul, ol, li, blockquote, figure, pre, pre > code";

export function codeBlock(text, caption = "") {
  const code = el("code", {}, new Text(text));
  const copy = copyButton(() => code.firstChild.data);
  const head = el("figcaption", {}, el("span", {}, caption), copy);
  return el("figure", { className: "code-block" }, head, el("pre", { tabIndex: 0 }, code));
}

function build(node, isMaths = false) {
  if (typeof node === "string") return new Text(node);
  const [tag, attributes, ...children] = node;
  if (tag === "pre") return codeBlock(children[0], attributes.caption);
  isMaths ||= tag === "math";
  const element = isMaths ? document.createElementNS(MATHML, tag) : el(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children) if (child) element.append(build(child, isMaths));
  return element;
}

/** What the server cannot render is shown as it was written. */
async function blocksOf(source) {
  try {
    return await (await render("markdown", source)).json();
  } catch {
    return [{ line: 0, node: ["p", { dir: "auto" }, source] }];
  }
}

function endOf(node) {
  return node.lastChild?.matches?.(TAKES_MORE_TEXT) ? endOf(node.lastChild) : node;
}

/** Only the blocks that can still change are parsed again, and until then the newest words show as plain text. */
export class MarkdownView {
  #container;
  #newest = el("span", { className: "verbatim" });
  #text = "";
  #isWhole = false;
  #rendered = 0;
  #settled = { characters: 0, blocks: 0 };
  #work = null;

  constructor(container) {
    this.#container = container;
  }

  /** The text may only grow. Resolves once all of it is rendered. */
  show(text, isWhole = true) {
    this.#text = text.trimEnd();
    this.#isWhole = isWhole;
    this.#showNewest();
    if (this.#rendered < this.#text.length) this.#work ??= this.#catchUp();
    return this.#work;
  }

  #showNewest() {
    this.#newest.remove();
    this.#newest.textContent = this.#text.slice(this.#rendered);
    if (this.#newest.textContent) endOf(this.#container).append(this.#newest);
  }

  async #catchUp() {
    while (this.#rendered < this.#text.length) {
      const source = this.#text.slice(this.#settled.characters);
      const blocks = await blocksOf(source);
      this.#newest.remove();
      const nodes = blocks.map(({ node }) => build(node));
      patch(this.#container, nodes, this.#settled.blocks);
      this.#rendered = this.#settled.characters + source.length;
      this.#settle(source, blocks);
      this.#showNewest();
      if (!this.#isWhole) await new Promise((wake) => setTimeout(wake, PAUSE_MS + source.length / CHARACTERS_A_MS));
    }
    this.#work = null;
  }

  /** The last block may yet join the one before it, as a list's next item does. */
  #settle(source, blocks) {
    const lines = source.split(/(?<=\n|\r(?!\n))/);
    const open = blocks.slice(0, -1).findLastIndex(({ line }) => line && !lines[line - 1].trim());
    if (open < 0) return;
    this.#settled.characters += lines.slice(0, blocks[open].line).join("").length;
    this.#settled.blocks += open;
  }
}

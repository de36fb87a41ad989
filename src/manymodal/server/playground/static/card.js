// The two halves of an exchange as they appear in the conversation.

import { el, fill } from "./dom.js";
import { preview } from "./media.js";

/** `results` are answers to tool calls. */
export function userCard({ text, media, results = [] }) {
  const said = (words) => el("div", { className: "verbatim", dir: "auto" }, words);
  const answers = results.flatMap(({ name, content }) => [
    el("div", { className: "hint" }, `Result of ${name}`),
    said(content),
  ]);
  const files = media.length > 0 && el("div", { className: "media" }, media.map(preview));
  return el("article", { className: "user", ariaLabel: "You" }, answers, files, text && said(text));
}

export class ReplyCard {
  body = el("div");
  actions = el("div", { className: "actions" });
  #notes = el("div");
  #figures = el("ul", { className: "figures", ariaLabel: "Speed and tokens" });
  #waiting = el("p", { className: "waiting" }, "Waiting for the model");
  #onBegin;

  constructor(modelId, onBegin) {
    this.#onBegin = onBegin;
    const footer = el("footer", {}, this.#figures, this.actions);
    const parts = [el("div", { className: "speaker" }, modelId), this.#waiting, this.body, this.#notes, footer];
    this.node = el("article", { className: "assistant", ariaLabel: "Reply", ariaBusy: "true" }, parts);
  }

  /** The model has answered, so it is loaded. */
  begin() {
    if (!this.#waiting.parentNode) return;
    this.#waiting.remove();
    this.#onBegin();
  }

  end() {
    this.#waiting.remove();
    this.node.ariaBusy = null;
  }

  note(text, kind = "hint") {
    this.#notes.append(el("p", { className: `note ${kind}`, role: kind === "error" ? "alert" : null }, text));
  }

  showFigures(figures) {
    fill(
      this.#figures,
      figures.map((figure) => el("li", {}, figure)),
    );
  }
}

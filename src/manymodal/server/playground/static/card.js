// Exchanges as they appear in the conversation.

import { byId, el, fill } from "./dom.js";
import { preview } from "./media.js";
import { TASKS } from "./tasks.js";

const log = byId("log");
let cards = new WeakMap();

/** `results` are answers to tool calls. */
function userCard({ text, media, results = [] }) {
  const said = (words) => el("div", { className: "verbatim", dir: "auto" }, words);
  const answers = results.flatMap(({ name, content }) => [
    el("div", { className: "hint" }, `Result of ${name}`),
    said(content),
  ]);
  const files = media.length > 0 && el("div", { className: "media" }, media.map(preview));
  return el("article", { className: "user", ariaLabel: "You" }, answers, files, text && said(text));
}

class Card {
  actions = el("div", { className: "actions" });
  #body = el("div");
  #notes = el("div");
  #answer = el("div", { className: "while-last when-idle" });
  #correction = el("div", { className: "correction when-idle" });
  #figures = el("ul", { className: "figures", ariaLabel: "Speed and tokens" });
  #waiting = el("p", { className: "waiting" }, "Waiting for the model");
  #reply;
  #exchange;
  #earlier;
  #repaint;

  constructor(exchange, earlier) {
    this.#exchange = exchange;
    this.#earlier = earlier;
    const speaker = el("div", { className: "speaker" }, exchange.model);
    const footer = el("footer", {}, this.#figures, this.actions);
    const parts = [speaker, this.#waiting, this.#body, this.#notes, this.#answer, footer];
    this.#reply = el("article", { className: "assistant", ariaLabel: "Reply", ariaBusy: "true" }, parts);
    this.node = el("div", { className: "exchange" }, userCard(exchange.draft), this.#correction, this.#reply);
    if (exchange.outcome) this.paint(true);
  }

  async paint(hasEnded) {
    const { task, outcome } = this.#exchange;
    const note = ({ text, kind = "hint" }) =>
      el("p", { className: `note ${kind}`, role: kind === "error" ? "alert" : null }, text);
    const figure = (text) => el("li", {}, text);
    this.#waiting.remove();
    fill(this.#notes, outcome.notes.map(note));
    fill(this.#figures, outcome.figures.map(figure));
    this.#repaint ??= TASKS[task].view(this.#body, this.#exchange, this.#earlier);
    await this.#repaint?.(outcome, hasEnded);
    if (hasEnded) this.#reply.ariaBusy = null;
  }

  /** The form is made once, so that what is typed into it stays. */
  offerAnswer(makeForm) {
    if (!this.#answer.firstChild) this.#answer.append(makeForm());
  }

  /** A second call takes the offer back. */
  offerCorrection(form) {
    fill(this.#correction, !this.#correction.firstChild && form);
    form.querySelector("textarea").focus();
  }
}

export const cardOf = (exchange) => cards.get(exchange);

export function forgetCards() {
  cards = new WeakMap();
}

/** Cards that are already in place are not moved, so that their recordings play on. */
export function showCards(path, edited) {
  const nodes = path.map((exchange, index) => {
    if (!cards.has(exchange)) cards.set(exchange, new Card(exchange, path.slice(0, index)));
    cardOf(exchange).node.classList.toggle("edited", exchange === edited);
    return cardOf(exchange).node;
  });
  for (const node of [...log.children]) if (!nodes.includes(node)) node.remove();
  log.append(...nodes.slice(log.children.length));
}

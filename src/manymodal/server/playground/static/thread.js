// A conversation as data. Retry and Edit replace nothing: they add another version, so the exchanges form a tree.
//
// A thread is {id, revision, exchanges, leaf, editing, attached}. `leaf` is the index of the last exchange on show,
// `editing` is {index, aside, text} while a message is back in the box, and `attached` are the box's files.
// An exchange is {index, parent, task, model, draft, outcome}, with `pending` until its reply has ended.

import { newId } from "./dom.js";

const TITLE_CHARACTERS = 120;

export const newThread = () => ({ id: newId(), exchanges: [], leaf: null, editing: null, attached: [] });

export function pathTo({ exchanges }, index) {
  const path = [];
  for (let at = index; at !== null; at = exchanges[at].parent) path.push(exchanges[at]);
  return path.reverse();
}

export const versionsOf = ({ exchanges }, { parent }) => exchanges.filter((other) => other.parent === parent);

/** Shows this version, with the latest of what followed it. */
export function turnTo(thread, exchange) {
  const next = thread.exchanges.findLast(({ parent }) => parent === exchange.index);
  if (next) turnTo(thread, next);
  else thread.leaf = exchange.index;
}

/** `origin` is where its draft came from: box, retry or results. */
export function begin(thread, fields, origin) {
  const exchange = { index: thread.exchanges.length, ...fields, outcome: null, pending: { origin, leaf: thread.leaf } };
  thread.exchanges.push(exchange);
  thread.leaf = exchange.index;
  return exchange;
}

/** Ends the last exchange. One with no reply is taken back, and a fragment does not displace a whole answer. */
export function conclude(thread) {
  const exchange = thread.exchanges.at(-1);
  const { origin, leaf } = exchange.pending;
  delete exchange.pending;
  if (exchange.outcome) thread.editing = null;
  else thread.exchanges.pop();
  const isWorse = origin === "retry" && exchange.outcome?.isPartial && !thread.exchanges[leaf].outcome.isPartial;
  if (!exchange.outcome || isWorse) thread.leaf = leaf;
  return { isWorse, goesBackToBox: !exchange.outcome && origin === "box" };
}

export function titleOf(thread) {
  const { text, media } = pathTo(thread, thread.leaf)[0]?.draft ?? { text: "", media: thread.attached };
  return (text.trim() || media.map(({ file }) => file.name).join(", ")).slice(0, TITLE_CHARACTERS);
}

// What can be done to the open conversation: send, stop, retry, edit, and turn to another.

import { cardOf, forgetCards, showCards } from "./card.js";
import { copyButton } from "./clipboard.js";
import { clearDraft, currentDraft, restoreDraft, setDraft, showBusy } from "./composer.js";
import { enter, keep, thread } from "./current.js";
import { announce, button, byId, el, fill } from "./dom.js";
import { askForKey } from "./key.js";
import { pick, pickedModel, refreshModels } from "./models.js";
import { Problem, clearProblem, inUsersWords, showNotice, showProblem } from "./problems.js";
import { follow } from "./scrolling.js";
import { taskOf } from "./tasks.js";
import { begin, conclude, newThread, pathTo, turnTo, versionsOf } from "./thread.js";
import { resultsForm } from "./tool-results.js";

const SAVE_EVERY_MS = 500;

let running = null;

export const isBusy = () => running !== null;
export const stop = () => running?.controller.abort();
export const lastExchange = () => thread.exchanges[thread.leaf];

/** A reply that looks finished may still have to be rendered and saved. This resolves once it has been. */
export const replySettled = () => running?.isSettling && running.ended;

const edited = () => thread.exchanges[thread.editing?.index];
const parentFor = (replacing) => (replacing ? replacing.parent : thread.leaf);

/** A reply that is still awaited cannot be part of a history. */
export const earlierThanDraft = (replacing = edited()) =>
  pathTo(thread, parentFor(replacing)).filter(({ outcome }) => outcome);

/** What would be sent, as the next message or in place of an exchange. */
export function plan(written, replacing = edited()) {
  const model = pickedModel();
  if (!model) throw new Problem("There is no model to send this to, as the server has not listed any yet.");
  const task = taskOf(model);
  const earlier = earlierThanDraft(replacing);
  const draft = task.completed?.(model, written, earlier) ?? written;
  return { model, task, earlier, draft, request: task.request(model, draft, earlier) };
}

function change(act) {
  act();
  clearProblem();
  showThread();
  keep();
}

function edit(exchange) {
  if (exchange.draft.results) {
    const submit = (results) => send({ ...exchange.draft, results }, "results", exchange);
    return cardOf(exchange).offerCorrection(resultsForm(exchange.draft.results, submit));
  }
  if (thread.editing) return;
  if (pickedModel() && taskOf(pickedModel()).name !== exchange.task) pick(exchange.model);
  change(() => {
    const aside = currentDraft();
    restoreDraft(exchange.draft);
    thread.editing = { index: exchange.index, aside, text: currentDraft().text };
  });
  byId("message").focus();
}

/** A text that has been changed stays in the box. */
export function cancelEdit() {
  change(() => {
    if (currentDraft().text === thread.editing.text) setDraft(thread.editing.aside);
    thread.editing = null;
  });
}

function versionPicker(exchange) {
  const versions = versionsOf(thread, exchange);
  const at = versions.indexOf(exchange);
  const arrow = (sign, ariaLabel, other) => {
    const onclick = () => change(() => turnTo(thread, other));
    return el("button", { className: "quiet", ariaLabel, disabled: !other, onclick }, sign);
  };
  const [back, on] = [arrow("‹", "Earlier version", versions[at - 1]), arrow("›", "Later version", versions[at + 1])];
  return (
    versions.length > 1 && el("span", { className: "hint when-idle" }, back, `${at + 1} of ${versions.length}`, on)
  );
}

function offerActions(exchange) {
  const { draft, outcome } = exchange;
  const card = cardOf(exchange);
  const isLast = exchange === lastExchange();
  fill(
    card.actions,
    versionPicker(exchange),
    outcome.text && copyButton(() => outcome.text),
    isLast && button("Retry", () => send(draft, "retry", exchange), "quiet when-idle"),
    button(isLast ? "Edit" : "Edit from here", () => edit(exchange), "quiet when-idle"),
  );
  const calls = outcome.message?.tool_calls?.map(({ id, function: { name } }) => ({ id, name }));
  if (calls) card.offerAnswer(() => resultsForm(calls, (results) => send({ text: "", media: [], results }, "results")));
}

function showThread() {
  const path = pathTo(thread, thread.leaf);
  showCards(path, edited());
  path.filter(({ pending }) => !pending).forEach(offerActions);
  document.body.classList.toggle("editing", Boolean(thread.editing));
}

export function redraw() {
  if (running) return;
  forgetCards();
  showThread();
}

async function report(error, planned) {
  if (error.status === 401) askForKey();
  const remedies = (await planned.task.remedies?.(error, planned)) ?? [];
  showProblem(new Problem(inUsersWords(error.message, planned.request.places), { remedies }));
}

async function receive(exchange, { task, request }, signal) {
  const card = cardOf(exchange);
  const saving = setInterval(keep, SAVE_EVERY_MS);
  let frame = null;
  const update = (outcome) => {
    if (!exchange.outcome && pickedModel()?.state !== "loaded") refreshModels();
    exchange.outcome = { ...outcome, isPartial: true };
    frame ??= requestAnimationFrame(() => {
      frame = null;
      card.paint(false);
    });
  };
  try {
    exchange.outcome = await task.run(request, signal, update);
  } catch (error) {
    if (!exchange.outcome) throw error;
    exchange.outcome.notes.push(signal.aborted ? { text: "Stopped." } : { text: error.message, kind: "error" });
  } finally {
    clearInterval(saving);
    cancelAnimationFrame(frame);
  }
  running.isSettling = true;
  await card.paint(true);
}

/** If no reply comes, everything is put back as it was: the draft in its box, and the version on show. */
export async function send(written, origin, replacing = edited()) {
  if (running) return showProblem(new Problem("A reply is still coming. Wait for it, or stop it."));
  let planned;
  try {
    planned = plan(written, replacing);
  } catch (error) {
    return showProblem(error);
  }
  const { model, task, draft } = planned;
  const exchange = begin(thread, { parent: parentFor(replacing), task: task.name, model: model.id, draft }, origin);
  const controller = new AbortController();
  running = { controller };
  running.ended = new Promise((resolve) => (running.end = resolve));
  change(() => origin === "box" && clearDraft());
  follow();
  showBusy(true);
  announce("Sent.");
  if (model.state !== "loaded") refreshModels();
  const failure = await receive(exchange, planned, controller.signal).catch((error) => error);
  clearProblem();
  if (failure && !controller.signal.aborted) await report(failure, planned);
  else announce(controller.signal.aborted ? "Stopped." : "The reply has ended.");
  const { isWorse, goesBackToBox } = conclude(thread);
  if (exchange.outcome) await keep();
  if (goesBackToBox) restoreDraft(written);
  if (isWorse)
    showNotice(`${exchange.outcome.notes.at(-1).text} The whole answer stays. Press › for the new fragment.`);
  keep();
  showThread();
  running.end();
  running = null;
  showBusy(false);
  refreshModels();
}

export async function open(next) {
  // A message that waited for this reply to settle may start another.
  while (running) {
    stop();
    await running.ended;
  }
  enter(next);
  clearProblem();
  redraw();
  follow();
}

export async function startAfresh() {
  const left = thread;
  if (left.exchanges.length) {
    await open(newThread());
    if (left.exchanges.length) showNotice("This is a new chat.", [button("Undo", () => open(left))]);
  }
  byId("message").focus();
}

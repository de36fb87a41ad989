// The exchanges so far, and the one under way. An exchange is {task, draft, request, card, node, outcome}.

import { ReplyCard, userCard } from "./card.js";
import { copyButton } from "./clipboard.js";
import { clearDraft, restoreDraft, showBusy } from "./composer.js";
import { announce, button, byId, el, fill } from "./dom.js";
import { askForKey } from "./key.js";
import { pickedModel, refreshModels } from "./models.js";
import { Problem, clearProblem, showProblem } from "./problems.js";
import { taskOf } from "./tasks.js";

const NEAR_THE_END_PX = 40;

const log = byId("log");
const scroller = byId("scroller");
let exchanges = [];
let running = null;
let isFollowing = true;

export const isBusy = () => running !== null;
export const stop = () => running?.controller.abort();
export const latestRequest = () => (running?.exchange ?? exchanges.at(-1))?.request;

export function requestFor(draft, earlier = exchanges) {
  const model = pickedModel();
  if (!model) throw new Problem("There is no model to send this to, as the server has not listed any yet.");
  return taskOf(model).request(model, draft, earlier);
}

function tick(id) {
  byId(id).click();
  clearProblem();
  byId("message").focus();
}

function report(error) {
  if (error.status === 401) askForKey();
  if (error.code === "context_length_exceeded" && exchanges.length && !byId("truncate").checked) {
    error.remedies = [button("Drop old turns", () => tick("truncate"))];
  } else if (error.message.includes("no chat template")) {
    error.remedies = [button("Complete raw text instead", () => tick("raw"))];
  }
  showProblem(error);
}

function takeBack(exchange) {
  exchanges.pop().node.remove();
  restoreDraft(exchange.draft);
  byId("message").focus();
}

function offerActions(exchange) {
  const { draft, outcome, card } = exchange;
  fill(
    card.actions,
    outcome.text && copyButton(() => outcome.text),
    button("Retry", () => send(draft, { replacing: exchange }), "quiet while-last"),
    !draft.results && button("Edit", () => takeBack(exchange), "quiet while-last"),
  );
}

/** If no reply comes, everything is put back as it was: the draft in its box, and the exchange that it would replace. */
export async function send(draft, { isFromComposer = false, replacing = null } = {}) {
  if (running) return showProblem(new Problem("A reply is still coming. Wait for it, or stop it."));
  const earlier = exchanges.filter((exchange) => exchange !== replacing);
  let request;
  try {
    request = requestFor(draft, earlier);
  } catch (error) {
    return showProblem(error);
  }
  const model = pickedModel();
  const card = new ReplyCard(model.id, () => pickedModel()?.state === "loaded" || refreshModels());
  const node = el("div", { className: "exchange" }, userCard(draft), card.node);
  const exchange = { task: taskOf(model), draft, request, card, node };
  const controller = new AbortController();
  running = { exchange, controller };
  running.ended = new Promise((resolve) => (running.end = resolve));
  clearProblem();
  if (isFromComposer) clearDraft();
  replacing?.node.remove();
  log.append(node);
  isFollowing = true;
  showBusy(true);
  announce("Sent.");
  if (model.state !== "loaded") refreshModels();
  try {
    exchange.outcome = await exchange.task.run(exchange, { signal: controller.signal, earlier, send });
    exchanges = [...earlier, exchange];
    card.end();
    offerActions(exchange);
    clearProblem();
    announce("The reply has ended.");
  } catch (error) {
    node.replaceWith(...(replacing ? [replacing.node] : []));
    if (isFromComposer) restoreDraft(draft);
    if (controller.signal.aborted) announce("Stopped.");
    else report(error);
  }
  running.end();
  running = null;
  showBusy(false);
  refreshModels();
}

export async function startAfresh() {
  stop();
  await running?.ended;
  exchanges = [];
  fill(log);
  clearProblem();
  byId("message").focus();
}

/** The view follows a growing reply, until the reader scrolls up. */
export function followReplies() {
  let top = 0;
  scroller.onscroll = () => {
    const isAtTheEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_THE_END_PX;
    isFollowing = isAtTheEnd || (isFollowing && scroller.scrollTop >= top);
    top = scroller.scrollTop;
  };
  const observer = new ResizeObserver(() => isFollowing && scroller.scrollTo(0, scroller.scrollHeight));
  observer.observe(log);
  observer.observe(scroller);
}

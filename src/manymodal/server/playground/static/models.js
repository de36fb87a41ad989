// The model picker, and whether its model is loaded.

import { listModels } from "./api.js";
import { button, byId, el, fill } from "./dom.js";
import { Problem } from "./problems.js";
import { recall, remember } from "./storage.js";

const STATES = { unloaded: "not loaded" };
// Each look is a line in the daemon's log, so they are rare unless a change is due.
const SETTLED_MS = 30_000;
const CHANGING_MS = 1000;

const picker = byId("model");
let models = [];
let timer;
let looks = 0;
let notify;

export const pickedModel = () => models.find((model) => model.id === picker.value);

/** A model whose config could not be read is given the benefit of the doubt. */
const takes = (model, kind) => model.input_modalities?.includes(kind) ?? true;

/** A base model's task is chat too, though it can only continue a text. */
const chats = (model) => model.task === "chat" && model.chats_about_text !== false;

function pick(id) {
  picker.value = id;
  picker.dispatchEvent(new Event("change"));
  byId("message").focus();
}

/** Offers the models that could take these kinds of media, if this one cannot. */
export function requireInputs(model, kinds) {
  const lacking = kinds.find((kind) => !takes(model, kind));
  if (!lacking) return;
  const able = models.filter((other) => other.input_modalities && kinds.every((kind) => takes(other, kind)));
  const message = `${model.id} takes no ${lacking} input.${able.length ? "" : " No model here takes all of these files."}`;
  throw new Problem(message, { remedies: able.map(({ id }) => button(`Use ${id}`, () => pick(id))) });
}

function showState(state) {
  const badge = byId("state");
  if (badge.dataset.state === state) return;
  badge.dataset.state = state;
  badge.textContent = STATES[state] ?? state;
}

function showModels() {
  const label = ({ id, task }) => (task && task !== "chat" ? `${id} (${task})` : id);
  const options = models.map((model) => el("option", { value: model.id }, label(model)));
  // Replacing the options would close the list under someone who is choosing.
  if (options.map((option) => option.text).join() !== [...picker.options].map((option) => option.text).join()) {
    const wanted = picker.value || recall("model");
    fill(picker, options);
    const first = models.find(({ id }) => id === wanted) ?? models.find(chats) ?? models[0];
    picker.value = first?.id ?? "";
    notify.onPick();
  }
  showState(pickedModel()?.state ?? "no models");
}

export async function refreshModels() {
  clearTimeout(timer);
  const look = ++looks;
  try {
    const listed = await listModels();
    if (look !== looks) return;
    models = listed;
    showModels();
  } catch (error) {
    if (look !== looks) return;
    showState(error.status === 401 ? "needs a key" : "offline");
    if (error.status === 401) return notify.onKeyNeeded();
  }
  const state = byId("state").dataset.state;
  const isChanging = state.endsWith("loading") || state === "offline" || (state === "unloaded" && notify.isBusy());
  timer = setTimeout(() => document.hidden || refreshModels(), isChanging ? CHANGING_MS : SETTLED_MS);
}

export function startPicker(listeners) {
  notify = listeners;
  picker.onchange = () => {
    remember("model", picker.value);
    showState(pickedModel().state);
    notify.onPick();
    refreshModels();
  };
  const lookAgain = () => document.hidden || byId("state").dataset.state === "needs a key" || refreshModels();
  addEventListener("focus", lookAgain);
  document.addEventListener("visibilitychange", lookAgain);
  return refreshModels();
}

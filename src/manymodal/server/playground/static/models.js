// The model picker, and whether its model is loaded.

import { listModels } from "./api.js";
import { byId, el, fill } from "./dom.js";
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

export const listedModels = () => models;
export const pickedModel = () => models.find((model) => model.id === picker.value);

/** A base model's task is chat too, though it can only continue a text. */
const chats = (model) => model.task === "chat" && model.chats_about_text !== false;

/** One that is no longer served is passed over. */
export function pick(id) {
  if (!models.some((model) => model.id === id)) return;
  picker.value = id;
  picker.dispatchEvent(new Event("change"));
  byId("message").focus();
}

/** The total grows as more files begin, and is unknown at first. */
function showDownload(download) {
  const { downloaded_bytes: value = 0, total_bytes: max = 0 } = download ?? {};
  const mib = (bytes) => Math.round(bytes / 2 ** 20).toLocaleString("en");
  const bar = el("progress", { ariaLabel: "Download", ...(max && { max, value }) });
  const amount = max ? `${Math.floor((100 * value) / max)}%, ${mib(value)} of ${mib(max)} MiB` : `${mib(value)} MiB`;
  fill(byId("download"), download && [bar, amount]);
}

function showState(state, download) {
  showDownload(download);
  const badge = byId("state");
  if (badge.dataset.state === state) return;
  badge.dataset.state = state;
  badge.textContent = STATES[state] ?? state;
}

function label({ id, task, parent }) {
  const about = [task !== "chat" && task, parent && `adapter of ${parent}`].filter(Boolean).join(", ");
  return about ? `${id} (${about})` : id;
}

function showModels() {
  const options = models.map((model) => el("option", { value: model.id }, label(model)));
  // Replacing the options would close the list under someone who is choosing.
  if (options.map((option) => option.text).join() !== [...picker.options].map((option) => option.text).join()) {
    const wanted = picker.value || recall("model");
    fill(picker, options);
    const first = models.find(({ id }) => id === wanted) ?? models.find(chats) ?? models[0];
    picker.value = first?.id ?? "";
    notify.onPick();
  }
  showState(pickedModel()?.state ?? "no models", pickedModel()?.download);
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
    showState(pickedModel().state, pickedModel().download);
    notify.onPick();
    refreshModels();
  };
  const lookAgain = () => document.hidden || byId("state").dataset.state === "needs a key" || refreshModels();
  addEventListener("focus", lookAgain);
  document.addEventListener("visibilitychange", lookAgain);
  return refreshModels();
}

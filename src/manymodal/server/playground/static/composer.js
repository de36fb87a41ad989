// The message box and its attachments. What it holds is a draft: {text, media}.

import { announce, button, byId, el, fill } from "./dom.js";
import { preview, readMedia } from "./media.js";
import { Problem } from "./problems.js";
import { keepAcrossReloads } from "./storage.js";

const box = byId("message");
// A keyboard on a screen has no Shift+Enter, so there Enter adds a line.
const touchOnly = matchMedia("(hover: none) and (pointer: coarse)");
let media = [];
let reading = Promise.resolve();
let notify;

export const isBlank = (draft) => !draft.text.trim() && !draft.media.length;
export const currentDraft = () => ({ text: box.value, media });

/** Resolves once every file that was dropped has been read. */
export const filesRead = () => reading;

function fitBox() {
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
}

function setMedia(items) {
  media = items;
  const chip = (item) => {
    const remove = button("×", () => {
      setMedia(media.filter((other) => other !== item));
      notify.onFiles();
      box.focus();
    });
    remove.ariaLabel = `Remove ${item.file.name}`;
    const picture = item.kind === "image" ? preview(item) : el("span", { className: "hint" }, item.kind);
    return el("li", {}, picture, el("span", { className: "name" }, item.file.name), remove);
  };
  fill(byId("tray"), media.map(chip));
}

export function setDraft(draft) {
  box.value = draft.text;
  box.dispatchEvent(new Event("input"));
  setMedia(draft.media);
}

export const clearDraft = () => setDraft({ text: "", media: [] });

/** Puts a message back, ahead of whatever has been typed since. */
export function restoreDraft(draft) {
  const others = media.filter(({ id }) => !draft.media.some((item) => item.id === id));
  setDraft({ text: [draft.text, box.value].filter(Boolean).join("\n\n"), media: [...draft.media, ...others] });
}

function attach(files) {
  reading = reading.then(async () => {
    const results = await Promise.allSettled(files.map((file) => readMedia(file)));
    setMedia([...media, ...results.flatMap(({ value }) => value ?? [])]);
    announce(`Attached: ${media.map(({ file }) => file.name).join(", ") || "nothing"}`);
    const refusals = results.flatMap(({ reason }) => reason?.message ?? []);
    notify.onFiles(refusals.length ? new Problem(refusals.join(" ")) : null);
  });
}

function acceptFiles() {
  byId("attach").onclick = () => byId("files").click();
  byId("files").onchange = ({ target }) => {
    attach([...target.files]);
    target.value = "";
    box.focus();
  };
  document.addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    // Office programs put a picture of copied text beside the text itself.
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    attach([...files]);
  });
  for (const type of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      document.body.classList.toggle("dropping", type === "dragover");
      if (type === "drop") attach([...event.dataTransfer.files]);
    });
  }
}

export function showBusy(isBusy) {
  const hadFocus = [byId("send"), byId("stop"), document.body].includes(document.activeElement);
  byId("send").hidden = isBusy;
  byId("stop").hidden = !isBusy;
  document.body.classList.toggle("busy", isBusy);
  if (hadFocus) box.focus();
}

export function startComposer(listeners) {
  notify = listeners;
  keepAcrossReloads(box);
  fitBox();
  acceptFiles();
  box.addEventListener("input", fitBox);
  addEventListener("resize", fitBox);
  box.onkeydown = (event) => {
    // Safari ends a composition before the Enter that confirms it, and marks that key only by this code.
    if (event.key !== "Enter" || event.shiftKey || touchOnly.matches || event.isComposing || event.keyCode === 229)
      return;
    event.preventDefault();
    notify.onSend();
  };
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    notify.onSend();
  };
  // The second half of a double click on Send lands here.
  byId("stop").onclick = ({ detail }) => detail > 1 || notify.onStop();
  document.addEventListener("keydown", ({ key, isComposing }) => {
    if (key === "Escape" && !isComposing && !document.querySelector("dialog[open]")) notify.onStop();
  });
}

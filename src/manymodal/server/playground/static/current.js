// The thread that is open in this tab, and keeping it saved.

import { currentDraft, restoreDraft } from "./composer.js";
import { byId } from "./dom.js";
import { remember } from "./storage.js";
import { saveThread } from "./store.js";
import { conclude, newThread } from "./thread.js";

const copies = new WeakSet();

export let thread = newThread();

export function storageTrouble(error) {
  if (error?.name === "QuotaExceededError") return "The browser's storage is full. Delete some under Chats.";
  return "The browser does not let this page store anything.";
}

export async function keep() {
  const kept = thread;
  kept.attached = currentDraft().media;
  let warning = "";
  try {
    if (await saveThread(kept)) copies.add(kept);
    if (copies.has(kept)) warning = "Another tab has changed this conversation, so Chats now has both.";
    if (kept === thread) remember("thread", kept.id);
  } catch (error) {
    if (kept.exchanges.length) warning = `This conversation is not being saved. ${storageTrouble(error)}`;
  }
  if (kept === thread) byId("saving").textContent = warning;
}

/** The page was closed or reloaded while a reply was coming. */
function recover() {
  const { draft, outcome } = thread.exchanges.at(-1);
  outcome?.notes.push({ text: "The page was closed before this reply had ended." });
  if (conclude(thread).goesBackToBox) restoreDraft(draft);
}

/** What is in the box stays there, and so leaves the old thread. */
export function enter(next) {
  const left = Object.assign(thread, { attached: [], editing: null });
  saveThread(left).catch(() => {}); // the user was told when it first failed
  thread = next;
  remember("thread", thread.id);
  restoreDraft({ text: "", media: thread.attached });
  if (thread.exchanges.at(-1)?.pending) recover();
  keep();
}

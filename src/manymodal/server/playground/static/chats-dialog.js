// The saved conversations, to reopen or delete.

import { lastExchange, open } from "./conversation.js";
import { keep, storageTrouble, thread } from "./current.js";
import { button, byId, el, fill } from "./dom.js";
import { pick } from "./models.js";
import { uncoverConversation } from "./panel.js";
import { Problem, showProblem } from "./problems.js";
import { recall } from "./storage.js";
import { deleteThread, listThreads, loadThread } from "./store.js";
import { newThread } from "./thread.js";

const WHEN = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

const dialog = byId("chats-dialog");

async function attempt(act) {
  byId("chats-problem").textContent = "";
  try {
    await act();
  } catch (error) {
    byId("chats-problem").textContent = error instanceof Problem ? error.message : storageTrouble(error);
  }
}

async function reopen(id) {
  if (id !== thread.id) {
    const saved = await loadThread(id);
    if (!saved) throw new Problem("That conversation has been deleted in another tab.");
    await open(saved);
    pick(lastExchange()?.model);
  }
  uncoverConversation();
  dialog.close();
}

function row({ id, title, updated }) {
  const opener = button(title, () => attempt(() => reopen(id)), "title");
  const remove = async () => {
    if (id === thread.id) await open(newThread());
    const bringBack = await deleteThread(id);
    const undo = bringBack && button("Undo", () => attempt(() => bringBack().then(showList)));
    fill(node, el("del", { className: "title" }, title), el("span", { className: "hint" }, "Deleted"), undo);
    undo?.focus();
    keep(); // there may be room for it now
  };
  const remover = Object.assign(
    button("Delete", () => attempt(remove)),
    { ariaLabel: `Delete ${title}` },
  );
  const when = el("time", { className: "hint" }, WHEN.format(updated));
  const node = el("li", { ariaCurrent: String(id === thread.id) }, opener, when, remover);
  return node;
}

async function showList() {
  const records = await listThreads();
  fill(byId("chats"), records.length ? records.map(row) : el("li", { className: "hint" }, "There are none yet."));
}

/** Resolves once the conversation that this tab had before a reload is open again. */
export async function startChats() {
  byId("close-chats").onclick = () => dialog.close();
  byId("open-chats").onclick = async () => {
    await attempt(showList);
    dialog.showModal();
  };
  try {
    const saved = recall("thread") && (await loadThread(recall("thread")));
    if (saved) await open(saved);
  } catch (error) {
    if (error instanceof Problem) showProblem(error);
  }
}

// Joins the parts of the page together.

import { startChats } from "./chats-dialog.js";
import { showCode, startCodeDialog } from "./code-dialog.js";
import { currentDraft, filesRead, isBlank, startComposer } from "./composer.js";
import {
  cancelEdit,
  earlierThanDraft,
  isBusy,
  lastExchange,
  plan,
  redraw,
  replySettled,
  send,
  startAfresh,
  stop,
} from "./conversation.js";
import { keep } from "./current.js";
import { button, byId } from "./dom.js";
import { requireInputs } from "./inputs.js";
import { askForKey, startKeyDialog } from "./key.js";
import { pickedModel, refreshModels, startPicker } from "./models.js";
import { showSettingsFor, startPanel, uncoverConversation } from "./panel.js";
import { clearProblem, showProblem } from "./problems.js";
import { startScrolling } from "./scrolling.js";
import { taskOf } from "./tasks.js";

/** Says at once, rather than at Send, if the model cannot take what is attached or was sent before. */
function checkFiles(refusal) {
  clearProblem();
  try {
    if (refusal) throw refusal;
    if (pickedModel() && taskOf(pickedModel()).name !== "completion")
      requireInputs(pickedModel(), currentDraft(), earlierThanDraft());
    if (currentDraft().media.length) plan(currentDraft());
  } catch (error) {
    showProblem(error);
  }
}

function showTask() {
  const model = pickedModel();
  if (!model) return;
  const task = taskOf(model);
  const { verb, placeholder, about } = task.wording(model);
  byId("send").textContent = verb;
  byId("message").placeholder = placeholder;
  byId("welcome-title").textContent = model.id;
  byId("welcome-text").textContent = about;
  showSettingsFor(task.name);
  checkFiles();
}

/** Resolves once the page has all that a request is made from. */
async function readyToPlan() {
  await Promise.all([resumed, filesRead()]);
  if (!pickedModel()) await refreshModels();
}

async function sendDraft() {
  await readyToPlan();
  await replySettled();
  if (!isBlank(currentDraft())) send(currentDraft(), "box");
}

/** The request always has the present model and settings. */
async function openCode() {
  await readyToPlan();
  const task = pickedModel() && taskOf(pickedModel());
  const last = lastExchange();
  const show = ({ request }, what) => showCode(request, `This is ${what}, with your settings as they are now.`);
  try {
    if (!isBlank(currentDraft())) show(plan(currentDraft()), "the message that you are writing");
    else if (last && last.task === task?.name) show(plan(last.draft, last), "the last message");
    else show(plan({ text: task?.example ?? "Hello!", media: [] }), "an example");
  } catch (error) {
    uncoverConversation();
    showProblem(error);
  }
}

startPanel();
showSettingsFor("chat");
startCodeDialog();
startScrolling();
startComposer({
  onSend: sendDraft,
  onStop: stop,
  onFiles(refusal) {
    checkFiles(refusal);
    keep();
  },
});
const resumed = startChats();
startKeyDialog(() => {
  clearProblem();
  refreshModels();
  redraw(); // nothing could be rendered without the key
  byId("message").focus();
});
startPicker({ onPick: showTask, onKeyNeeded: askForKey, isBusy });
byId("raw").onchange = showTask;
byId("open-code").onclick = openCode;
byId("editing").append(button("Undo the edit", cancelEdit));
byId("new-chat").onclick = () => {
  uncoverConversation();
  startAfresh();
};

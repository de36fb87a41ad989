// Joins the parts of the page together.

import { showCode, startCodeDialog } from "./code-dialog.js";
import { currentDraft, filesRead, isBlank, startComposer } from "./composer.js";
import { followReplies, isBusy, latestRequest, requestFor, send, startAfresh, stop } from "./conversation.js";
import { byId } from "./dom.js";
import { askForKey, startKeyDialog } from "./key.js";
import { pickedModel, refreshModels, startPicker } from "./models.js";
import { showSettingsFor, startPanel, uncoverConversation } from "./panel.js";
import { clearProblem, showProblem } from "./problems.js";
import { taskOf } from "./tasks.js";

/** Says at once, rather than at Send, if the model cannot take what is attached. */
function checkFiles(refusal) {
  clearProblem();
  try {
    if (refusal) throw refusal;
    if (currentDraft().media.length) requestFor(currentDraft());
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

async function sendDraft() {
  await filesRead();
  if (!pickedModel()) await refreshModels();
  if (!isBlank(currentDraft())) send(currentDraft(), { isFromComposer: true });
}

function openCode() {
  const example = (pickedModel() && taskOf(pickedModel()).example) ?? "Hello!";
  try {
    if (!isBlank(currentDraft())) showCode(requestFor(currentDraft()), "This is the request that you are writing.");
    else if (latestRequest()) showCode(latestRequest(), "This is the last request that was sent.");
    else showCode(requestFor({ text: example, media: [] }), "This is an example with your settings.");
  } catch (error) {
    uncoverConversation();
    showProblem(error);
  }
}

startPanel();
showSettingsFor("chat");
startCodeDialog();
followReplies();
startComposer({ onSend: sendDraft, onStop: stop, onFiles: checkFiles });
startKeyDialog(() => {
  clearProblem();
  refreshModels();
  byId("message").focus();
});
startPicker({ onPick: showTask, onKeyNeeded: askForKey, isBusy });
byId("raw").onchange = showTask;
byId("open-code").onclick = openCode;
byId("new-chat").onclick = () => {
  uncoverConversation();
  startAfresh();
};

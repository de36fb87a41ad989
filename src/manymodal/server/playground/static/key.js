// Asks for the API key.

import { hasKey, listModels, setKey } from "./api.js";
import { byId } from "./dom.js";

const dialog = byId("key-dialog");

export function askForKey() {
  byId("open-key").hidden = false;
  byId("key-problem").textContent = "";
  if (!dialog.open) dialog.showModal();
}

export function startKeyDialog(onAccepted) {
  byId("open-key").hidden = !hasKey();
  byId("open-key").onclick = askForKey;
  byId("close-key").onclick = () => dialog.close();
  dialog.onclose = () => (byId("key").value = "");
  byId("key-form").onsubmit = async (event) => {
    event.preventDefault();
    const offered = byId("key").value.trim();
    try {
      await listModels(offered);
    } catch (error) {
      byId("key-problem").textContent = error.status === 401 ? "The server did not accept that key." : error.message;
      byId("key").select();
      return;
    }
    if (!dialog.open) return; // it was cancelled meanwhile
    setKey(offered);
    dialog.close();
    onAccepted();
  };
}

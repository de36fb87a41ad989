// The settings panel as a thing on the page: when it shows, and which of its controls do.

import { button, byId } from "./dom.js";
import { revealButton, showNotice } from "./problems.js";
import { keepAcrossReloads } from "./storage.js";

const CITY = { type: "object", properties: { city: { type: "string", maxLength: 40 } }, required: ["city"] };
const EXAMPLES = {
  tools: [
    { type: "function", function: { name: "get_weather", description: "Get a city's weather.", parameters: CITY } },
  ],
  schema: CITY,
};

const panel = byId("settings");
const narrow = matchMedia("(max-width: 56rem)");

function setOpen(isOpen) {
  document.body.classList.toggle("settings-open", isOpen);
  byId("toggle-settings").ariaExpanded = String(isOpen);
}

/** On a narrow screen the panel takes the conversation's place. */
export function uncoverConversation() {
  if (narrow.matches) setOpen(false);
}

export function showSettingsFor(task) {
  for (const part of panel.querySelectorAll("[data-tasks]"))
    part.hidden = !part.dataset.tasks.split(" ").includes(task);
}

/** A button that ticks a setting and says so, since the panel may be closed. Null if it is ticked already. */
export function offerSetting(id, label) {
  const field = byId(id);
  const tick = () => {
    if (!field.checked) field.click();
    showNotice(`"${field.labels[0].textContent}" is now on in the settings. Send it again.`, [revealButton(field)]);
    byId("message").focus();
  };
  return field.checked ? null : button(label, tick);
}

/** An example never replaces what was typed, and a folded section says when it is in force. */
function showUse() {
  for (const offer of panel.querySelectorAll("[data-example]"))
    offer.hidden = Boolean(byId(offer.dataset.example).value);
  for (const section of panel.querySelectorAll("details")) {
    section.classList.toggle(
      "in-use",
      [...section.querySelectorAll("textarea")].some((field) => field.value.trim()),
    );
  }
}

export function startPanel() {
  panel.querySelectorAll("input, select, textarea").forEach((field) => keepAcrossReloads(field));
  panel.addEventListener("input", showUse);
  panel.addEventListener("reveal", ({ target }) => {
    setOpen(true);
    target.closest("details")?.setAttribute("open", "");
  });
  for (const offer of panel.querySelectorAll("[data-example]")) {
    offer.onclick = () => {
      const field = byId(offer.dataset.example);
      field.value = JSON.stringify(EXAMPLES[field.id], null, 2);
      field.setSelectionRange(0, 0);
      field.focus();
      field.dispatchEvent(new Event("input", { bubbles: true }));
    };
  }
  byId("toggle-settings").onclick = () => setOpen(!document.body.classList.contains("settings-open"));
  narrow.onchange = () => setOpen(!narrow.matches);
  setOpen(!narrow.matches);
  showUse();
}

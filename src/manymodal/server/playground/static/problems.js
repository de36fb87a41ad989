// What went wrong, shown above the message box.

import { button, byId, el, fill } from "./dom.js";

/** `field` is the control to mend, and `remedies` are buttons that would mend it. */
export class Problem extends Error {
  constructor(message, { field = null, remedies = [], status = null, code = null } = {}) {
    super(message);
    Object.assign(this, { field, remedies, status, code });
  }
}

export function clearProblem() {
  fill(byId("problem"));
  for (const field of document.querySelectorAll("[aria-invalid]")) field.ariaInvalid = null;
}

export function revealButton(field) {
  return button("Show the setting", () => {
    field.dispatchEvent(new Event("reveal", { bubbles: true }));
    field.focus();
  });
}

function show(message, buttons, className) {
  clearProblem();
  byId("problem").className = className;
  fill(byId("problem"), el("span", {}, message), buttons);
}

export function showProblem({ message, field, remedies = [] }) {
  show(message, [...remedies, field && revealButton(field)], "");
  if (field) field.ariaInvalid = "true";
}

/** For what the user should know, though nothing went wrong. */
export function showNotice(message, buttons = []) {
  show(message, buttons, "notice");
}

/** The server names a part of the request, where the user knows a file or a line. */
export function inUsersWords(message, places = {}) {
  const named = (place, whole) => places[place] ?? places[whole] ?? place;
  return message.replace(/\b(\w+\[\d+\])(?:\.content(?:\[\d+\])?)?|^file(?=:)/g, named);
}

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

function reveal(field) {
  field.dispatchEvent(new Event("reveal", { bubbles: true }));
  field.focus();
}

export function showProblem({ message, field, remedies = [] }) {
  clearProblem();
  const show = field && button("Show the setting", () => reveal(field));
  fill(byId("problem"), el("span", {}, message), remedies, show);
  if (field) field.ariaInvalid = "true";
}

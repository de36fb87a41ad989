// Shows a request as code to copy.

import { baseUrl, hasKey } from "./api.js";
import { copyButton } from "./clipboard.js";
import { byId } from "./dom.js";
import { curl, python } from "./snippets.js";

const LONG_MEDIA = /(;base64,[\w+/]{24})[^"\s]{2000}[^"\s]*/g;

const dialog = byId("code-dialog");
let shown;

function code() {
  const write = { curl, python }[byId("code-language").querySelector(":checked").value];
  return write(shown.request, baseUrl(), hasKey());
}

function paint() {
  const whole = code();
  const shortened = whole.replace(LONG_MEDIA, "$1…");
  const notes = [
    shown.caption,
    shortened !== whole && "Files are shortened here, and Copy gives them whole.",
    shown.request.form && "Run it in the file's folder.",
    hasKey() && "It reads the key from MANYMODAL_API_KEY.",
  ];
  byId("code").textContent = shortened;
  byId("code-note").textContent = notes.filter(Boolean).join(" ");
}

export function showCode(request, caption) {
  shown = { request, caption };
  paint();
  dialog.showModal();
}

export function startCodeDialog() {
  byId("code-language").onchange = paint;
  byId("close-code").onclick = () => dialog.close();
  byId("code-buttons").append(copyButton(code, "Copy", "primary"));
}

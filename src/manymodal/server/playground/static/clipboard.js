// Buttons that copy.

import { announce, button } from "./dom.js";

const CONFIRM_MS = 1500;

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page on plain HTTP at another machine has no navigator.clipboard.
    const supply = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", supply);
    const copied = document.execCommand("copy");
    document.removeEventListener("copy", supply);
    return copied;
  }
}

export function copyButton(getText, label = "Copy", className = "quiet") {
  const node = button(label, null, className);
  node.onclick = async () => {
    node.textContent = (await copy(getText())) ? "Copied" : "The browser refused";
    announce(node.textContent);
    setTimeout(() => (node.textContent = label), CONFIRM_MS);
  };
  return node;
}

// Building the page. A string child becomes a text node, so nothing is ever parsed as HTML.

export const byId = (id) => document.getElementById(id);

const present = (children) => children.flat().filter((child) => child || child === 0);

/** Children that are null, false or empty are left out. */
export function el(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...present(children));
  return node;
}

export function fill(node, ...children) {
  node.replaceChildren(...present(children));
}

export function button(label, onclick, className = "quiet") {
  return el("button", { type: "button", className, onclick }, label);
}

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** Says something to a screen reader alone. */
export function announce(text) {
  byId("announcer").textContent = text;
}

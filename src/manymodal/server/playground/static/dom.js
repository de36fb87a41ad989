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

/** Makes the children from `start` on like these. Those that can stay do, with their selection, scroll and press. */
export function patch(node, children, start = 0) {
  const shown = [...node.childNodes].slice(start);
  shown.slice(children.length).forEach((old) => old.remove());
  children.forEach((fresh, index) => {
    const old = shown[index];
    if (!old) node.append(fresh);
    else if (old instanceof Text && fresh.data?.startsWith(old.data)) old.appendData(fresh.data.slice(old.length));
    else if (!old.cloneNode().isEqualNode(fresh.cloneNode())) old.replaceWith(fresh);
    else if (old.localName !== "button") patch(old, [...fresh.childNodes]);
  });
}

/** The second half of a double click is ignored, since by then another button may have moved under the pointer. */
export function button(label, act, className = "quiet") {
  return el("button", { type: "button", className, onclick: ({ detail }) => detail > 1 || act() }, label);
}

export function table(titles, rows) {
  const row = (cells, tag = "td") => el("tr", {}, ...cells.map((cell) => el(tag, { dir: "auto" }, cell)));
  const body = el("tbody", {}, ...rows.map((cells) => row(cells)));
  return el("div", { className: "wide" }, el("table", {}, el("thead", {}, row(titles, "th")), body));
}

/** A page on plain HTTP at another machine has no crypto.randomUUID. */
export const newId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** Says something to a screen reader alone. */
export function announce(text) {
  byId("announcer").textContent = text;
}

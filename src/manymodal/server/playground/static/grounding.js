// Draws a reply's boxes and its action over the picture. Coordinates are in the picture's own pixels.

import { el } from "./dom.js";
import { uprightUrl } from "./media.js";

const ARROWS = { SCROLL_UP: "↑", SCROLL_DOWN: "↓", SCROLL_LEFT: "←", SCROLL_RIGHT: "→", TYPE: "I" };
const COLOURS = 5;
const TALLEST_REM = 28;

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function outline({ box: [left, top, right, bottom], polygon }, index) {
  const corners = polygon ?? [
    [left, top],
    [right, top],
    [right, bottom],
    [left, bottom],
  ];
  return svg("polygon", { points: corners.join(" "), class: `colour-${index % COLOURS}` });
}

function placed(node, x, y, { width, height }) {
  Object.assign(node.style, { left: `${(100 * x) / width}%`, top: `${(100 * y) / height}%` });
  return node;
}

/** It sits above the box and runs rightward, unless the picture ends there. */
function tag({ label, box: [left, top, right] }, index, size) {
  const isLate = left > size.width * 0.6;
  const node = el("span", { className: `tag colour-${index % COLOURS}` }, label ?? String(index + 1));
  node.style.translate = `${isLate ? "-100%" : "0"} ${top > size.height * 0.12 ? "-100%" : "0"}`;
  return placed(node, isLate ? right : left, top, size);
}

function spelled({ name, arguments: { box, actions, ...others } }) {
  const values = Object.entries(others).map(([key, value]) => `${key}=${JSON.stringify(value)}`);
  const steps = [actions ?? []].flat().map((step) => (step?.arguments ? spelled(step) : JSON.stringify(step)));
  return `${name}(${[...values, ...steps].join(", ")})`;
}

function pointer({ name, arguments: { box } }, size) {
  const node = el("span", { className: "pointer" }, ARROWS[name]);
  return placed(node, (box[0] + box[2]) / 2, (box[1] + box[3]) / 2, size);
}

export function groundingFigure({ image: size, boxes, action, points = [] }, picture) {
  const photo = el("img", { alt: picture.file.name });
  const missing = el("span", { className: "banner" }, `${picture.file.name} cannot be shown just now.`);
  uprightUrl(picture).then(
    (url) => (photo.src = url),
    () => photo.replaceWith(missing),
  );
  const shapes = svg(
    "svg",
    { viewBox: `0 0 ${size.width} ${size.height}`, "aria-hidden": true },
    ...boxes.map(outline),
  );
  const target = action?.arguments.box;
  // The action's own box is the last, and is tagged with what to do there.
  const labelled = boxes.map((box, index) =>
    target && index === boxes.length - 1 ? { ...box, label: action.name } : box,
  );
  const tags = labelled.map((box, index) => tag(box, index, size));
  const mark = action && (target ? pointer(action, size) : el("span", { className: "banner" }, spelled(action)));
  const dots = points.map(({ label, point }) =>
    placed(el("span", { className: "pointer", title: label ?? "" }), ...point, size),
  );
  const stage = el("div", { className: "stage" }, photo, shapes, tags, dots, mark);
  stage.style.aspectRatio = `${size.width} / ${size.height}`;
  stage.style.maxWidth = `${(TALLEST_REM * size.width) / size.height}rem`;

  const warning = action?.sensitive && el("strong", { className: "error" }, " The model marks this as sensitive.");
  const caption = [
    action && el("li", {}, el("code", {}, spelled(action)), " ", action.description, warning),
    ...boxes.map(({ label, box }, index) => el("li", {}, `${label ?? `Box ${index + 1}`}: ${box.join(", ")}`)),
    ...points.map(({ label, point }, index) => el("li", {}, `${label ?? `Point ${index + 1}`}: ${point.join(", ")}`)),
  ];
  return el("figure", { className: "grounding" }, stage, el("figcaption", {}, el("ul", {}, caption)));
}

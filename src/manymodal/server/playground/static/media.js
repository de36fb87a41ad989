// A file that the user brought, as {id, file, kind, dataUrl, previewUrl}, and how it is shown.

import { BODY_MIB, render } from "./api.js";
import { el, newId } from "./dom.js";
import { Problem } from "./problems.js";

// For files whose type the browser does not know.
const EXTENSIONS = {
  image: /\.(png|jpe?g|webp|gif|bmp|tiff?|avif|hei[cf])$/i,
  audio: /\.(wav|mp3|flac|og[ga]|opus|m4a|weba|aac|aiff?|caf|amr)$/i,
  video: /\.(mp4|mov|webm|mkv|avi|mpe?g|flv|asf|wmv|ogv)$/i,
};

export const isPdf = (file) => file.type === "application/pdf" || /\.pdf$/i.test(file.name);

function isText(bytes) {
  try {
    return !new TextDecoder("utf-8", { fatal: true }).decode(bytes).includes("\0");
  } catch {
    return false;
  }
}

function statedKind(file) {
  const kinds = Object.keys(EXTENSIONS);
  return (
    kinds.find((kind) => file.type.startsWith(`${kind}/`)) ?? kinds.find((kind) => EXTENSIONS[kind].test(file.name))
  );
}

/** A voice recording in WebM or Ogg is typed as video. */
function isOnlySound(file, url) {
  if (!/^video\/(webm|ogg)/.test(file.type)) return false;
  return new Promise((resolve) => {
    const probe = el("video", { preload: "metadata", src: url, onerror: () => resolve(false) });
    probe.onloadedmetadata = () => resolve(probe.videoWidth === 0);
  });
}

function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Problem(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

/** It is copied, so that a later change to the file on disk does not reach the conversation. */
export async function readMedia(given, id = newId()) {
  const { name, type, size } = given;
  if (type === "image/svg+xml") throw new Problem(`${name} is an SVG, which no model reads. Save it as a PNG.`);
  if (!size) throw new Problem(`${name} is empty.`);
  if (size > BODY_MIB << 20) throw new Problem(`${name} is larger than the limit of ${BODY_MIB} MiB.`);
  const dataUrl = await dataUrlOf(given);
  const bytes = await given.arrayBuffer();
  const kind = statedKind(given) ?? ((isPdf(given) || isText(bytes)) && "document");
  if (!kind) throw new Problem(`${name} is not an image, audio, video, a PDF or UTF-8 text.`);
  const file = new File([bytes], name, { type });
  const previewUrl = kind === "document" ? null : URL.createObjectURL(file);
  return { id, file, dataUrl, previewUrl, kind: (await isOnlySound(file, previewUrl)) ? "audio" : kind };
}

/** The picture as a model gets it. Browsers cannot show HEIC or TIFF, and do not turn a WebP upright. */
export function uprightUrl(item) {
  const fetchIt = async () => URL.createObjectURL(await (await render("picture", item.file)).blob());
  return (item.upright = Promise.resolve(item.upright ?? Promise.reject()).catch(fetchIt));
}

/** What cannot be shown goes by its name. */
export function preview(item) {
  const { file, kind, previewUrl } = item;
  const name = el("span", { className: "file-name" }, file.name);
  if (kind === "document") return name;
  const giveUp = () => node.replaceWith(name);
  const askServer = () => uprightUrl(item).then((src) => Object.assign(node, { src, onerror: giveUp }), giveUp);
  const node =
    kind === "image"
      ? el("img", { src: previewUrl, alt: file.name, onerror: askServer })
      : el(kind, { src: previewUrl, controls: true, preload: "metadata", ariaLabel: file.name, onerror: giveUp });
  node.title = file.name;
  if (file.type === "image/webp") uprightUrl(item).then((src) => (node.src = src), console.warn);
  return node;
}

// A file that the user brought, as {file, kind, dataUrl, previewUrl}, and how it is shown.

import { BODY_MIB } from "./api.js";
import { el } from "./dom.js";
import { Problem } from "./problems.js";

// For files whose type the browser does not know.
const EXTENSIONS = {
  image: /\.(png|jpe?g|webp|gif|bmp|tiff?|avif|hei[cf])$/i,
  audio: /\.(wav|mp3|flac|og[ga]|opus|m4a|weba|aac|aiff?|caf|amr)$/i,
  video: /\.(mp4|mov|webm|mkv|avi|mpe?g|flv|asf|wmv|ogv)$/i,
};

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

export async function readMedia(file) {
  const kind = statedKind(file);
  if (!kind) throw new Problem(`${file.name} is not an image, audio or video file.`);
  if (file.type === "image/svg+xml")
    throw new Problem(`${file.name} is an SVG, which no model reads. Save it as a PNG.`);
  if (!file.size) throw new Problem(`${file.name} is empty.`);
  if (file.size > BODY_MIB << 20) throw new Problem(`${file.name} is larger than the limit of ${BODY_MIB} MiB.`);
  const dataUrl = await dataUrlOf(file);
  const previewUrl = URL.createObjectURL(file);
  return { file, dataUrl, previewUrl, kind: (await isOnlySound(file, previewUrl)) ? "audio" : kind };
}

/** The server reads formats that a browser cannot show, such as TIFF. Those go by their name. */
export function preview({ file, kind, previewUrl }) {
  const node =
    kind === "image"
      ? el("img", { src: previewUrl, alt: file.name })
      : el(kind, { src: previewUrl, controls: true, preload: "metadata", ariaLabel: file.name });
  node.onerror = () => node.replaceWith(el("span", { className: "file-name" }, file.name));
  return node;
}

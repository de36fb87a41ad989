// Speech to text.

import { chunksOf, post } from "./api.js";
import { button, byId, el, patch } from "./dom.js";
import { requireInputs } from "./inputs.js";
import { noticesIn } from "./notices.js";
import { Problem, showProblem } from "./problems.js";
import { seconds } from "./reply.js";
import { withoutBlanks } from "./settings.js";

const EXTENSIONS = { json: "txt", text: "txt", verbose_json: "json", srt: "srt", vtt: "vtt" };

async function textOf(response, format) {
  if (format === "json") return (await response.json()).text;
  return format === "verbose_json" ? JSON.stringify(await response.json(), null, 2) : response.text();
}

function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  el("a", { href, download: name }).click();
}

/** A stream carries no times, so subtitles that were not asked for at first take a request of their own. */
function downloadButton(extension, file, { text, route, fields }) {
  const label = `Download .${extension}`;
  const subtitles = async () => (await post({ route, form: { ...fields, file, response_format: extension } })).text();
  let content = extension === EXTENSIONS[fields.response_format] ? text : null;
  const node = button(label, async () => {
    Object.assign(node, { disabled: true, textContent: "Timing the subtitles…" });
    try {
      download(`${file.name.replace(/\.[^.]*$/, "")}.${extension}`, (content ??= await subtitles()));
    } catch (error) {
      showProblem(error);
    }
    Object.assign(node, { disabled: false, textContent: label });
  });
  return node;
}

export const transcription = {
  name: "transcription",

  wording: () => ({
    verb: "Transcribe",
    placeholder: "Optional: names or words to expect",
    about: "It turns speech into text. Drop, paste or attach a recording.",
  }),

  request(model, draft, earlier) {
    const { text, media } = draft;
    requireInputs(model, draft, earlier);
    if (media.length !== 1)
      throw new Problem(media.length ? "Transcribe one file at a time." : "Attach a recording first.");
    const [{ file }] = media;
    const route = byId("translate").checked ? "audio/translations" : "audio/transcriptions";
    const options = {
      language: byId("language").value.trim(),
      prompt: text,
      response_format: byId("transcript-format").value,
    };
    return { route, form: withoutBlanks({ model: model.id, file, ...options }), places: { file: file.name } };
  },

  async run(request, signal, update) {
    const asked = performance.now();
    const { route, form } = request;
    const { file, ...fields } = form;
    const stream = EXTENSIONS[form.response_format] === "txt";
    const response = await post({ route, form: { ...form, stream } }, signal);
    const notes = noticesIn(response, request);
    const outcome = (text) => ({ text, route, fields, notes, figures: [seconds(performance.now() - asked)] });
    let text = "";
    if (response.headers.get("content-type")?.startsWith("text/event-stream")) {
      for await (const { delta = "", untranscribed = [] } of chunksOf(response)) {
        for (const { start, end } of untranscribed)
          notes.push({ text: `The model failed to transcribe ${start.toFixed(1)} to ${end.toFixed(1)} s.` });
        if ((text += delta)) update(outcome(text));
      }
    } else text = await textOf(response, form.response_format);
    if (!text.trim()) notes.push({ text: "The model heard no speech." });
    return outcome(text);
  },

  view(body, { draft }) {
    const [{ file }] = draft.media;
    const text = el("div", { className: "text verbatim", dir: "auto" });
    body.append(el("div", { className: "hint" }, `Transcript of ${file.name}`), text);
    return (outcome, hasEnded) => {
      patch(text, [new Text(outcome.text)]);
      if (!hasEnded) return;
      const extensions = new Set([EXTENSIONS[outcome.fields.response_format], "srt", "vtt"]);
      const buttons = [...extensions].map((extension) => downloadButton(extension, file, outcome));
      body.append(el("div", { className: "downloads" }, buttons));
    };
  },
};

// Speech to text.

import { post } from "./api.js";
import { byId, el } from "./dom.js";
import { Problem } from "./problems.js";
import { seconds } from "./reply.js";
import { withoutBlanks } from "./settings.js";

async function textOf(response, format) {
  if (format === "json") return (await response.json()).text;
  return format === "verbose_json" ? JSON.stringify(await response.json(), null, 2) : response.text();
}

export const transcription = {
  name: "transcription",

  wording: () => ({
    verb: "Transcribe",
    placeholder: "Optional: names or words to expect",
    about: "It turns speech into text. Drop, paste or attach a recording.",
  }),

  request(model, { text, media }) {
    const picture = media.find(({ kind }) => kind === "image");
    if (picture) throw new Problem(`${picture.file.name} is an image, and ${model.id} takes a recording.`);
    if (media.length !== 1)
      throw new Problem(media.length ? "Transcribe one file at a time." : "Attach a recording first.");
    const route = byId("translate").checked ? "audio/translations" : "audio/transcriptions";
    const options = {
      language: byId("language").value.trim(),
      prompt: text,
      response_format: byId("transcript-format").value,
    };
    return { route, form: withoutBlanks({ model: model.id, file: media[0].file, ...options }) };
  },

  async run({ request, card }, { signal }) {
    const asked = performance.now();
    const text = await textOf(await post(request, signal), request.form.response_format);
    card.body.append(el("div", { className: "text verbatim", dir: "auto" }, text));
    if (!text.trim()) card.note("The model heard no speech.");
    card.showFigures([seconds(performance.now() - asked)]);
    return { text };
  },
};

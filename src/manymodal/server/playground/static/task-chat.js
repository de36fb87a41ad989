// Chat: each request holds the whole conversation.

import { byId, el } from "./dom.js";
import { groundingFigure } from "./grounding.js";
import { requireInputs } from "./models.js";
import { streamReply } from "./reply-view.js";
import { generationFields, toolFields } from "./settings.js";

function mediaPart({ kind, dataUrl }) {
  const detail = kind === "image" && byId("low-detail").checked && { detail: "low" };
  return { type: `${kind}_url`, [`${kind}_url`]: { url: dataUrl, ...detail } };
}

function messagesOf({ text, media, results }) {
  if (results) return results.map(({ id, content }) => ({ role: "tool", tool_call_id: id, content }));
  const content = media.length ? [...media.map(mediaPart), ...(text ? [{ type: "text", text }] : [])] : text;
  return [{ role: "user", content }];
}

const chatsIn = (earlier) => earlier.filter(({ task }) => task === chat);
const mediaIn = (draft, earlier) => [...chatsIn(earlier).flatMap((exchange) => exchange.draft.media), ...draft.media];

function resultsForm(calls, send) {
  const fields = calls.map(() => el("textarea", { className: "code", rows: 2 }));
  const labels = calls.map((call, index) => el("label", {}, `Result of ${call.function.name}`, fields[index]));
  const onsubmit = (event) => {
    event.preventDefault();
    const results = calls.map((call, index) => ({
      id: call.id,
      name: call.function.name,
      content: fields[index].value,
    }));
    send({ text: "", media: [], results });
  };
  const submit = el("button", { className: "primary" }, calls.length > 1 ? "Send results" : "Send result");
  return el("form", { className: "results while-last", onsubmit }, labels, submit);
}

export const chat = {
  name: "chat",

  wording(model) {
    const kinds = new Intl.ListFormat("en-GB").format(
      model.input_modalities?.map((x) => (x === "image" ? "images" : x)) ?? [],
    );
    const context = model.max_model_len ? `, up to ${model.max_model_len.toLocaleString("en")} tokens` : "";
    const files = model.input_modalities?.length > 1 ? " Drop or paste a file anywhere on the page." : "";
    return { verb: "Send", placeholder: "Write a message", about: kinds && `It takes ${kinds}${context}.${files}` };
  },

  request(model, draft, earlier) {
    requireInputs(
      model,
      mediaIn(draft, earlier).map(({ kind }) => kind),
    );
    const system = byId("system").value;
    const messages = [
      ...(system.trim() ? [{ role: "system", content: system }] : []),
      ...chatsIn(earlier).flatMap(({ draft, outcome }) => [...messagesOf(draft), outcome.message]),
      ...messagesOf(draft),
    ];
    const truncation = byId("truncate").checked ? "auto" : undefined;
    const fields = generationFields({ ...toolFields(), reasoning_effort: byId("reasoning_effort").value, truncation });
    return { route: "chat/completions", json: { model: model.id, messages, ...fields } };
  },

  async run({ request, draft, card }, { signal, earlier, send }) {
    const { text, message, grounding } = await streamReply(request, card, signal);
    const picture = mediaIn(draft, earlier).findLast(({ kind }) => kind === "image");
    if (grounding && picture) card.body.append(groundingFigure(grounding, picture));
    if (message.tool_calls) card.body.append(resultsForm(message.tool_calls, send));
    return { text, message };
  },
};

// Chat: each request holds the whole conversation.

import { post } from "./api.js";
import { byId, el } from "./dom.js";
import { groundingFigure } from "./grounding.js";
import { requireInputs } from "./inputs.js";
import { isPdf } from "./media.js";
import { offerSetting } from "./panel.js";
import { replyView } from "./reply-view.js";
import { streamReply } from "./reply.js";
import { generationFields, toolFields } from "./settings.js";

const hasPictures = (item) => item.kind === "image" || isPdf(item.file);
const chatsIn = (earlier) => earlier.filter(({ task }) => task === "chat");
const mediaIn = (draft, earlier) => [...chatsIn(earlier).flatMap((exchange) => exchange.draft.media), ...draft.media];

function mediaPart(item) {
  const { kind, file, dataUrl } = item;
  const detail = hasPictures(item) && byId("low-detail").checked && { detail: "low" };
  if (kind === "document") return { type: "file", file: { filename: file.name, file_data: dataUrl }, ...detail };
  return { type: `${kind}_url`, [`${kind}_url`]: { url: dataUrl, ...detail } };
}

/** Each is {message, name, media}. */
function turnsOf({ text, media, results }, name) {
  const answer = ({ id, name, content }) => ({
    message: { role: "tool", tool_call_id: id, content },
    name: `the result of ${name}`,
  });
  if (results) return results.map(answer);
  const content = media.length ? [...media.map(mediaPart), ...(text ? [{ type: "text", text }] : [])] : text;
  return [{ message: { role: "user", content }, name, media }];
}

function placesOf(turns) {
  const places = turns.flatMap(({ name, media = [] }, at) => [
    [`messages[${at}]`, name],
    ...media.map(({ file }, part) => [`messages[${at}].content[${part}]`, file.name]),
  ]);
  return Object.fromEntries(places);
}

/** Whether the message would fit if all the turns before it were dropped. */
async function fitsAlone({ model, draft }) {
  const { messages, tools } = chat.request(model, draft, []).json;
  try {
    const counted = await (await post({ route: "../tokenize", json: { model: model.id, messages, tools } })).json();
    return counted.count < counted.max_model_len;
  } catch (error) {
    return error.code !== "context_length_exceeded";
  }
}

/** The server scales boxes to the last picture, even where the model meant a later video or a PDF's page. */
function drawing(grounding, media) {
  const subject = media.findLast((item) => hasPictures(item) || item.kind === "video");
  const picture = grounding.action ? media.findLast(({ kind }) => kind === "image") : subject;
  if (picture?.kind === "image") return groundingFigure(grounding, picture);
  return el("p", { className: "note hint" }, `Boxes are drawn only on a picture, and not on ${subject?.file.name}.`);
}

export const chat = {
  name: "chat",

  wording(model) {
    const kinds = model.input_modalities?.map((x) => (x === "image" ? "images" : x));
    const listed = kinds && new Intl.ListFormat("en-GB").format([...kinds, "PDFs"]);
    const context = model.max_model_len ? `, up to ${model.max_model_len.toLocaleString("en")} tokens` : "";
    const about = listed && `It takes ${listed}${context}. Drop or paste a file anywhere on the page.`;
    return { verb: "Send", placeholder: "Write a message", about };
  },

  /** An agent for GUIs reads its task from the last message alone, so a bare screenshot gets the task so far. */
  completed(model, draft, earlier) {
    const own = chatsIn(earlier).filter((exchange) => exchange.model === model.id);
    const isAgent =
      /cogagent/i.test(model.id) || own.some(({ outcome }) => outcome.text.includes("Grounded Operation:"));
    const task = own.findLast((exchange) => exchange.draft.text.trim())?.draft.text;
    return isAgent && task && draft.media.length && !draft.text.trim() ? { ...draft, text: task } : draft;
  },

  request(model, draft, earlier) {
    requireInputs(model, draft, earlier);
    const system = byId("system").value;
    const turns = [
      ...(system.trim() ? [{ message: { role: "system", content: system }, name: "the system prompt" }] : []),
      ...chatsIn(earlier).flatMap(({ draft, outcome }, index) => [
        ...turnsOf(draft, `your message ${index + 1}`),
        { message: outcome.message, name: `reply ${index + 1}` },
      ]),
      ...turnsOf(draft, "this message"),
    ];
    const truncation = byId("truncate").checked ? "auto" : undefined;
    const fields = generationFields({ ...toolFields(), reasoning_effort: byId("reasoning_effort").value, truncation });
    const messages = turns.map(({ message }) => message);
    return { route: "chat/completions", json: { model: model.id, messages, ...fields }, places: placesOf(turns) };
  },

  run: streamReply,

  async remedies({ code, message }, planned) {
    if (message.includes("no chat template")) return [offerSetting("raw", "Complete raw text instead")];
    if (code !== "context_length_exceeded") return [];
    const { model, draft, earlier } = planned;
    const seesPictures = model.input_modalities?.includes("image") && mediaIn(draft, earlier).some(hasPictures);
    const droppable = chatsIn(earlier).filter((exchange) => !exchange.draft.results).length > (draft.results ? 1 : 0);
    const canDrop = droppable && !byId("truncate").checked && (draft.results || (await fitsAlone(planned)));
    return [
      seesPictures && offerSetting("low-detail", "Use low image detail"),
      canDrop && offerSetting("truncate", "Drop old turns"),
    ];
  },

  view(body, exchange, earlier) {
    const paint = replyView(body, exchange);
    return (outcome, hasEnded) => {
      if (hasEnded && outcome.grounding) body.append(drawing(outcome.grounding, mediaIn(exchange.draft, earlier)));
      return paint(outcome, hasEnded);
    };
  },
};

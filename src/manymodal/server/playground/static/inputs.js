// Whether a model can take a message's files, and which models could.

import { button, byId } from "./dom.js";
import { listedModels, pick } from "./models.js";
import { Problem } from "./problems.js";

/** A model whose config could not be read is given the benefit of the doubt. */
function takes({ task, input_modalities: kinds }, { kind }) {
  if (task === "transcription") return kind === "audio" || kind === "video"; // it hears a video's sound
  if (task && task !== "chat") return false;
  return kinds?.includes(kind === "document" ? "text" : kind) ?? true;
}

const takesAll = (model, media) => media.every((item) => takes(model, item));

function offer(model, media, remembered) {
  const isChat = model.task === "chat";
  if (!model.task || !takesAll(model, media) || (!isChat && media.length !== 1)) return null;
  if (!isChat || takesAll(model, remembered)) return button(`Use ${model.id}`, () => pick(model.id));
  const pickAfresh = () => {
    pick(model.id);
    byId("new-chat").click();
  };
  return media.length ? button(`Use ${model.id} in a new chat`, pickAfresh) : null;
}

/** Only a chat model is also sent the files of the earlier chat. */
export function requireInputs(model, { media }, earlier) {
  const remembered = earlier.filter(({ task }) => task === "chat").flatMap(({ draft }) => draft.media);
  const refused = media.find((item) => !takes(model, item));
  const old = (model.task ?? "chat") === "chat" && remembered.find((item) => !takes(model, item));
  if (!refused && !old) return;
  const others = listedModels().filter((other) => other !== model);
  const remedies = others.map((other) => offer(other, media, remembered)).filter(Boolean);
  const { kind, file } = refused ?? old;
  const lack = `${model.id} takes no ${kind} input`;
  if (!refused) {
    remedies.push(button("Start a new chat", () => byId("new-chat").click()));
    throw new Problem(`${lack}, and an earlier message holds ${file.name}.`, { remedies });
  }
  const none = remedies.length ? "" : ` No model here takes ${media.length > 1 ? "all of these files" : "it"}.`;
  throw new Problem(`${lack}, so it cannot take ${file.name}.${none}`, { remedies });
}

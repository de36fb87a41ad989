// What the page does with a draft depends on the model. A task has:
//   name                             which settings apply
//   example                          a draft's text, if a greeting would not do
//   wording(model)                   the page's labels
//   request(model, draft, earlier)   what to send; it throws a Problem rather than leave anything out
//   run(exchange, context)           sends it, fills the card, and resolves to an outcome whose `text` can be copied

import { byId } from "./dom.js";
import { chat } from "./task-chat.js";
import { completion } from "./task-completion.js";
import { embedding } from "./task-embedding.js";
import { rerank } from "./task-rerank.js";
import { transcription } from "./task-transcription.js";

export function taskOf(model) {
  return { embedding, rerank, transcription }[model.task] ?? (byId("raw").checked ? completion : chat);
}

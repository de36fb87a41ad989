// What the page does with a draft depends on the model. A task has:
//   name                               which settings apply
//   example                            a draft's text, if a greeting would not do
//   wording(model)                     the page's labels
//   completed(model, draft, earlier)   optional: the draft with what is carried over from earlier exchanges
//   request(model, draft, earlier)     what to send; it throws a Problem rather than leave anything out
//   run(request, signal, update)       sends it and resolves to an outcome, giving `update` any unfinished ones
//   remedies(error, planned)           optional: buttons that would mend a refusal
//   view(body, exchange, earlier)      shows the outcome, or gives a function of (outcome, hasEnded) that does
// An outcome is stored, so it is plain data: {text, figures, notes}, and whatever else its view needs.

import { byId } from "./dom.js";
import { chat } from "./task-chat.js";
import { completion } from "./task-completion.js";
import { embedding } from "./task-embedding.js";
import { rerank } from "./task-rerank.js";
import { transcription } from "./task-transcription.js";

export const TASKS = { chat, completion, embedding, rerank, transcription };

export function taskOf(model) {
  const task = TASKS[model.task] ?? chat;
  return task === chat && byId("raw").checked ? completion : task;
}

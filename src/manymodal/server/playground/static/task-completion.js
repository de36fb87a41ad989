// Raw text for the model to continue, with no template and no history.

import { Problem } from "./problems.js";
import { replyView } from "./reply-view.js";
import { streamReply } from "./reply.js";
import { generationFields } from "./settings.js";

// The route's own default of 16 is too few to judge a model by.
const DEFAULT_TOKENS = 128;

export const completion = {
  name: "completion",

  wording: () => ({
    verb: "Complete",
    placeholder: "Write the start of a text",
    about: `It continues your text as it stands, by ${DEFAULT_TOKENS} tokens unless Max tokens is set.`,
  }),

  request(model, { text, media }) {
    if (media.length) throw new Problem("Raw text cannot have files. Remove them, or go back to chat in the settings.");
    return {
      route: "completions",
      json: { model: model.id, prompt: text, max_tokens: DEFAULT_TOKENS, ...generationFields({}) },
    };
  },

  run: streamReply,
  view: replyView,
};

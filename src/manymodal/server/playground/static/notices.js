// What the server did not take as it was sent, which it says in headers.

import { counted } from "./dom.js";
import { inUsersWords } from "./problems.js";

const WORDING = {
  "dropped-turns": (count) => `The model did not see ${counted(Number(count), "earlier message")}.`,
  unenforced: (what) => `These parts of the schema were not enforced: ${what}.`,
  unseen: (what) => `The model did not see: ${what}.`,
  truncated: (what) => `Cut to fit the model: ${what}.`,
  untranscribed: (what) => `The model failed to transcribe ${what}.`,
  "ignored-tools": (what) => `The model was not given these tools: ${what}.`,
};

export function noticesIn({ headers }, { places }) {
  return Object.entries(WORDING).flatMap(([name, say]) => {
    const value = headers.get(`x-manymodal-${name}`);
    return value ? [{ text: say(inUsersWords(value, places)) }] : [];
  });
}

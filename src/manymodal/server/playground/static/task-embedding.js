// Texts to vectors, with which of them are alike.

import { post } from "./api.js";
import { byId, counted, el, table } from "./dom.js";
import { requireInputs } from "./inputs.js";
import { linesOf, placesOf } from "./lines.js";
import { noticesIn } from "./notices.js";
import { seconds } from "./reply.js";
import { numberIn, withoutBlanks } from "./settings.js";

const VALUES_SHOWN = 3;
const PAIRS_SHOWN = 5;

function dot(a, b) {
  let sum = 0;
  for (let at = 0; at < a.length; at++) sum += a[at] * b[at];
  return sum;
}

/** Each vector's nearest other as {other, cosine}, and the nearest pairs of all as {one, other, cosine}. */
function likenesses(vectors) {
  const lengths = vectors.map((vector) => Math.sqrt(dot(vector, vector)) || 1);
  const nearest = [];
  let pairs = [];
  vectors.forEach((vector, one) => {
    for (let other = one + 1; other < vectors.length; other++) {
      const cosine = dot(vector, vectors[other]) / (lengths[one] * lengths[other]);
      if (!(nearest[one]?.cosine >= cosine)) nearest[one] = { other, cosine };
      if (!(nearest[other]?.cosine >= cosine)) nearest[other] = { other: one, cosine };
      pairs.push({ one, other, cosine });
    }
    pairs = pairs.sort((a, b) => b.cosine - a.cosine).slice(0, PAIRS_SHOWN);
  });
  return { nearest, pairs };
}

function startOf(vector) {
  const start = vector.slice(0, VALUES_SHOWN).map((value) => value.toFixed(4));
  return start.join(", ") + (vector.length > VALUES_SHOWN ? ", …" : "");
}

export const embedding = {
  name: "embedding",

  wording: () => ({
    verb: "Embed",
    placeholder: "Write a text, or one on each line",
    about: "It turns text into vectors. Write several lines to see which of them are alike.",
  }),

  request(model, draft, earlier) {
    requireInputs(model, draft, earlier);
    const lines = byId("by-line").checked ? linesOf(draft.text) : [{ line: draft.text, name: "the text" }];
    const json = { model: model.id, input: lines.map(({ line }) => line), dimensions: numberIn("dimensions") };
    return { route: "embeddings", json: withoutBlanks(json), places: placesOf(lines, "input") };
  },

  async run(request, signal) {
    const asked = performance.now();
    const response = await post(request, signal);
    const { data, usage } = await response.json();
    const vectors = data.map((item) => item.embedding);
    const sizes = [counted(vectors[0].length, "dimension"), `${counted(usage.prompt_tokens, "token")} in`];
    return {
      figures: [seconds(performance.now() - asked), ...sizes],
      notes: noticesIn(response, request),
      text: JSON.stringify(vectors),
      texts: request.json.input,
      starts: vectors.map(startOf),
      ...likenesses(vectors),
    };
  },

  view(body, { outcome: { texts, starts, nearest, pairs } }) {
    const score = (cosine) => [el("meter", { value: cosine, ariaHidden: "true" }), cosine.toFixed(3)];
    const pairRows = pairs.map(({ one, other, cosine }) => [texts[one], texts[other], score(cosine)]);
    const rows = texts.map((text, at) => {
      const likeness = nearest[at] ? [texts[nearest[at].other], nearest[at].cosine.toFixed(3)] : [];
      return [text, el("code", {}, starts[at]), ...likeness];
    });
    body.append(table(["Text", "Vector", ...(pairs.length ? ["Nearest text", "Cosine"] : [])], rows));
    if (pairs.length > 1) body.append(table(["Most alike pairs", "", "Cosine"], pairRows));
  },
};

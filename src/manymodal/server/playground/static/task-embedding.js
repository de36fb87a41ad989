// Texts to vectors, with how alike they are.

import { post } from "./api.js";
import { byId, counted, el } from "./dom.js";
import { Problem } from "./problems.js";
import { seconds } from "./reply.js";
import { numberIn, withoutBlanks } from "./settings.js";

const VALUES_SHOWN = 3;

const dot = (a, b) => a.reduce((sum, value, index) => sum + value * b[index], 0);
const cosine = (a, b) => dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b));

function vectorTable(texts, vectors) {
  const compares = texts.length > 1;
  const row = (vector, index) => {
    const start = vector.slice(0, VALUES_SHOWN).map((value) => value.toFixed(4));
    const values = el("code", {}, start.join(", "), vector.length > VALUES_SHOWN && ", …");
    const likeness = compares && el("td", { className: "right" }, cosine(vectors[0], vector).toFixed(3));
    return el("tr", {}, el("td", { dir: "auto" }, texts[index]), el("td", {}, values), likeness);
  };
  const titles = ["Text", "Vector", compares && "Cosine with the first"].map((title) => title && el("th", {}, title));
  return el(
    "div",
    { className: "wide" },
    el("table", {}, el("thead", {}, el("tr", {}, titles)), el("tbody", {}, vectors.map(row))),
  );
}

export const embedding = {
  name: "embedding",

  wording: () => ({
    verb: "Embed",
    placeholder: "Write a text, or one on each line",
    about: "It turns text into vectors. Write several lines to see how close each is to the first.",
  }),

  request(model, { text, media }) {
    if (media.length) throw new Problem(`${model.id} embeds only text. Remove the files, or pick another model.`);
    const input = byId("by-line").checked ? text.split("\n").filter((line) => line.trim()) : [text];
    return { route: "embeddings", json: withoutBlanks({ model: model.id, input, dimensions: numberIn("dimensions") }) };
  },

  async run({ request, card }, { signal }) {
    const asked = performance.now();
    const { data, usage } = await (await post(request, signal)).json();
    const vectors = data.map((item) => item.embedding);
    card.body.append(vectorTable(request.json.input, vectors));
    const sizes = [counted(vectors[0].length, "dimension"), `${counted(usage.prompt_tokens, "token")} in`];
    card.showFigures([seconds(performance.now() - asked), ...sizes]);
    return { text: JSON.stringify(vectors) };
  },
};

// A query and documents to their order of relevance.

import { post } from "./api.js";
import { byId, counted, el } from "./dom.js";
import { Problem } from "./problems.js";
import { seconds } from "./reply.js";
import { numberIn, withoutBlanks } from "./settings.js";

function rankingTable(documents, results) {
  const row = ({ index, relevance_score }) =>
    el(
      "tr",
      {},
      el("td", { dir: "auto" }, documents[index]),
      el("td", { className: "right" }, relevance_score.toFixed(4)),
    );
  const titles = [el("th", {}, "Document"), el("th", { className: "right" }, "Score")];
  return el(
    "div",
    { className: "wide" },
    el("table", {}, el("thead", {}, el("tr", {}, titles)), el("tbody", {}, results.map(row))),
  );
}

export const rerank = {
  name: "rerank",
  example: "Where is Oslo?\nCats purr.\nOslo is in Norway.",

  wording: () => ({
    verb: "Rank",
    placeholder: "Write a query, and then one document on each line",
    about: "It orders documents by how well they answer a query. Write the query first, and then one on each line.",
  }),

  request(model, { text, media }) {
    if (media.length) throw new Problem(`${model.id} ranks only text. Remove the files, or pick another model.`);
    const [query, ...documents] = text.split("\n").filter((line) => line.trim());
    if (!documents.length) throw new Problem("Write the documents under the query, one on each line.");
    const options = {
      top_n: numberIn("top_n"),
      instruction: byId("instruction").value,
      normalize: byId("normalize").checked || undefined,
    };
    return { route: "rerank", json: withoutBlanks({ model: model.id, query, documents, ...options }) };
  },

  async run({ request, card }, { signal }) {
    const asked = performance.now();
    const { results, usage } = await (await post(request, signal)).json();
    card.body.append(rankingTable(request.json.documents, results));
    card.showFigures([seconds(performance.now() - asked), `${counted(usage.prompt_tokens, "token")} in`]);
    return { text: JSON.stringify(results) };
  },
};

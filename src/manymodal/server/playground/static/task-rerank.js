// A query and documents to their order of relevance.

import { post } from "./api.js";
import { byId, counted, table } from "./dom.js";
import { requireInputs } from "./inputs.js";
import { linesOf, placesOf } from "./lines.js";
import { noticesIn } from "./notices.js";
import { Problem } from "./problems.js";
import { seconds } from "./reply.js";
import { numberIn, withoutBlanks } from "./settings.js";

export const rerank = {
  name: "rerank",
  example: "Where is Oslo?\nCats purr.\nOslo is in Norway.",

  wording: () => ({
    verb: "Rank",
    placeholder: "Write a query, and then one document on each line",
    about: "It orders documents by how well they answer a query. Write the query first, and then one on each line.",
  }),

  request(model, draft, earlier) {
    requireInputs(model, draft, earlier);
    const [query, ...documents] = linesOf(draft.text);
    if (!documents.length) throw new Problem("Write the documents under the query, one on each line.");
    const json = withoutBlanks({
      model: model.id,
      query: query.line,
      documents: documents.map(({ line }) => line),
      top_n: numberIn("top_n"),
      instruction: byId("instruction").value,
      normalize: byId("normalize").checked || undefined,
    });
    return { route: "rerank", json, places: placesOf(documents, "documents") };
  },

  async run(request, signal) {
    const asked = performance.now();
    const response = await post(request, signal);
    const { results, usage } = await response.json();
    return {
      figures: [seconds(performance.now() - asked), `${counted(usage.prompt_tokens, "token")} in`],
      notes: noticesIn(response, request),
      text: JSON.stringify(results),
      rows: results.map(({ index, relevance_score }) => [request.json.documents[index], relevance_score.toFixed(4)]),
    };
  },

  view: (body, { outcome }) => body.append(table(["Document", "Score"], outcome.rows)),
};

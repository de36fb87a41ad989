// Shows a streamed reply in its card: reasoning, text, tool calls and figures.

import { chunksOf, post } from "./api.js";
import { counted, el, fill } from "./dom.js";
import { codeBlock, showMarkdown } from "./markdown.js";
import { Reply } from "./reply.js";

const FORMAT_FIELD = /^(response_format|structured_outputs|guided_)/;

function painter(card, reply, isVerbatim) {
  const thought = el("div", { className: "verbatim", dir: "auto" });
  const reasoning = el("details", { className: "reasoning", open: true }, el("summary", {}, "Reasoning"), thought);
  const text = el("div", { className: isVerbatim ? "text verbatim" : "text markdown" });
  const calls = el("div", { className: "calls" });
  card.body.append(reasoning, text, calls);
  reasoning.hidden = true;
  return () => {
    reasoning.hidden = !reply.reasoning;
    if (thought.textContent !== reply.reasoning) thought.textContent = reply.reasoning;
    if (isVerbatim) text.textContent = reply.text;
    else showMarkdown(text, reply.text);
    fill(
      calls,
      reply.calls.map(({ function: call }) => codeBlock(call.arguments, `Tool call: ${call.name}`)),
    );
    card.showFigures(reply.figures());
  };
}

/** Rejects only if nothing came. After that, what has come is kept, with a note of how it ended. */
export async function streamReply(request, card, signal) {
  const reply = new Reply();
  const isVerbatim = "prompt" in request.json || Object.keys(request.json).some((name) => FORMAT_FIELD.test(name));
  const paint = painter(card, reply, isVerbatim);
  const response = await post(request, signal);
  const dropped = Number(response.headers.get("x-manymodal-dropped-turns"));
  if (dropped) card.note(`The model did not see ${counted(dropped, "earlier message")}.`);
  let frame = null;
  try {
    for await (const chunk of chunksOf(response)) {
      reply.add(chunk);
      card.begin();
      frame ??= requestAnimationFrame(() => {
        frame = null;
        paint();
      });
    }
  } catch (error) {
    if (reply.isEmpty) throw error;
    if (signal.aborted) card.note("Stopped.");
    else card.note(error.message, "error");
  } finally {
    cancelAnimationFrame(frame);
  }
  paint();
  if (reply.finishReason === "length") card.note("The reply was cut short, by Max tokens or a full context.");
  else if (reply.isEmpty) card.note("The model ended its reply without a word.");
  if (reply.calls.length && !reply.message.tool_calls) card.note("An unfinished call is left out of later requests.");
  return reply;
}

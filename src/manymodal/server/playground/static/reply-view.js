// Shows what a model has written: reasoning, text and tool calls.

import { el, patch } from "./dom.js";
import { MarkdownView, codeBlock } from "./markdown.js";

export function replyView(body, { outcome: { isVerbatim } }) {
  const thought = el("div", { className: "verbatim", dir: "auto" });
  const reasoning = el("details", { className: "reasoning", open: true }, el("summary", {}, "Reasoning"), thought);
  const text = el("div", { className: isVerbatim ? "text verbatim" : "text markdown" });
  const markdown = new MarkdownView(text);
  const calls = el("div", { className: "calls" });
  body.append(reasoning, text, calls);
  return (outcome, hasEnded) => {
    const blocks = outcome.calls.map(({ function: call }) => codeBlock(call.arguments, `Tool call: ${call.name}`));
    reasoning.hidden = !outcome.message.reasoning_content;
    patch(thought, [new Text(outcome.message.reasoning_content ?? "")]);
    patch(calls, blocks);
    return isVerbatim ? patch(text, [new Text(outcome.text)]) : markdown.show(outcome.text, hasEnded);
  };
}

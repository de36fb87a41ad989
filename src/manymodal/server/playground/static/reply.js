// A streamed reply, gathered from its chunks, and how fast it came.

import { chunksOf, post } from "./api.js";
import { counted } from "./dom.js";
import { noticesIn } from "./notices.js";

const FORMAT_FIELD = /^(response_format|structured_outputs|guided_)/;

export const seconds = (ms) => `${(ms / 1000).toFixed(2)} s`;

class Reply {
  text = "";
  reasoning = "";
  calls = [];
  grounding = null;
  finishReason = null;
  #asked = performance.now();
  #first = null;
  #latest = null;

  get isEmpty() {
    return !this.text && !this.reasoning && !this.calls.length;
  }

  /** Calls that may be unfinished are left out. */
  get message() {
    const tool_calls = this.finishReason === "tool_calls" ? this.calls : [];
    return {
      role: "assistant",
      content: this.text,
      ...(this.reasoning && { reasoning_content: this.reasoning }),
      ...(tool_calls.length && { tool_calls }),
    };
  }

  add({ choices: [choice], usage }) {
    if (!choice) return;
    this.#latest = { time: performance.now(), usage };
    this.#first ??= this.#latest;
    const delta = choice.delta ?? { content: choice.text };
    this.text += delta.content ?? "";
    this.reasoning += delta.reasoning_content ?? "";
    this.grounding = delta.grounding ?? this.grounding;
    this.finishReason = choice.finish_reason ?? this.finishReason;
    for (const { index, id, function: piece } of delta.tool_calls ?? []) {
      this.calls[index] ??= { id, type: "function", function: { name: piece.name, arguments: "" } };
      this.calls[index].function.arguments += piece.arguments;
    }
  }

  figures() {
    if (!this.#first) return [];
    const { time, usage } = this.#latest;
    const later = usage.completion_tokens - this.#first.usage.completion_tokens;
    const elapsed = time - this.#first.time;
    return [
      `first token ${seconds(this.#first.time - this.#asked)}`,
      later > 0 && elapsed > 0 && `${((1000 * later) / elapsed).toFixed(1)} tokens/s`,
      `${counted(usage.completion_tokens, "token")} out`,
      `${usage.prompt_tokens.toLocaleString("en")} in, ${usage.prompt_tokens_details.cached_tokens.toLocaleString("en")} cached`,
    ].filter(Boolean);
  }
}

export async function streamReply(request, signal, update) {
  const reply = new Reply();
  const isVerbatim = "prompt" in request.json || Object.keys(request.json).some((name) => FORMAT_FIELD.test(name));
  const response = await post(request, signal);
  const notices = noticesIn(response, request);
  const outcome = (...remarks) => {
    const { text, message, calls, grounding } = reply;
    const notes = [...notices, ...remarks.filter(Boolean).map((text) => ({ text }))];
    return { text, message, calls, grounding, isVerbatim, notes, figures: reply.figures() };
  };
  for await (const chunk of chunksOf(response)) {
    reply.add(chunk);
    if (!reply.isEmpty) update(outcome());
  }
  const isCut = reply.finishReason === "length";
  return outcome(
    isCut && "The reply was cut short, by Max tokens or a full context.",
    !isCut && reply.isEmpty && "The model ended its reply without a word.",
    reply.calls.length && !reply.message.tool_calls && "An unfinished call is left out of later requests.",
  );
}

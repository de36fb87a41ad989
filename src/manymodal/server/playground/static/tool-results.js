// The form in which the user answers a model's tool calls, or corrects the answers.

import { el } from "./dom.js";
import { keepAcrossReloads } from "./storage.js";

/** A call is {id, name}, and a result is a call with its `content`. */
export function resultsForm(calls, onSubmit) {
  const fields = calls.map(({ id, content }) => {
    const field = el("textarea", { className: "code", rows: 2, value: content ?? "" });
    if (content === undefined) keepAcrossReloads(field, `result.${id}`);
    return field;
  });
  const labels = calls.map(({ name, content }, index) =>
    el("label", {}, `${content === undefined ? "Result" : "Corrected result"} of ${name}`, fields[index]),
  );
  const onsubmit = (event) => {
    event.preventDefault();
    onSubmit(calls.map(({ id, name }, index) => ({ id, name, content: fields[index].value })));
  };
  const submit = el("button", { className: "primary" }, calls.length > 1 ? "Send results" : "Send result");
  return el("form", { className: "results", onsubmit }, labels, submit);
}

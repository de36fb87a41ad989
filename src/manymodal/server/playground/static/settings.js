// Reads the settings into request fields. One that is empty is left out, and one that is wrong stops the request.

import { byId } from "./dom.js";
import { Problem } from "./problems.js";

const SET_BY_THE_PAGE = ["model", "messages", "prompt", "stream", "stream_options", "n", "functions"];
const SCHEMA_WRAPPERS = (
  "response_format json_schema schema text output_config output_format format extra_body structured_outputs json " +
  "guided_json function parameters input_schema"
).split(" ");
const SCHEMA_KEYWORDS = /^(type|properties|required|items|prefixItems|enum|const|pattern|\$ref|(any|one|all)Of)$/;

const isObject = (value) => value !== null && typeof value === "object" && !Array.isArray(value);

function refuse(id, reason) {
  const field = byId(id);
  throw new Problem(`${field.labels[0].firstChild.textContent}: ${reason}`, { field });
}

export const withoutBlanks = (fields) =>
  Object.fromEntries(Object.entries(fields).filter(([, value]) => value !== undefined && value !== ""));

export function numberIn(id) {
  const field = byId(id);
  if (!field.validity.valid) refuse(id, field.validationMessage);
  return field.value ? field.valueAsNumber : undefined;
}

function jsonIn(id) {
  const exactly = (_, value) => {
    if (typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER) {
      throw new RangeError("A number over 2^53 would be rounded by the browser");
    }
    return value;
  };
  try {
    return byId(id).value.trim() ? JSON.parse(byId(id).value, exactly) : undefined;
  } catch (error) {
    return refuse(id, `${error instanceof SyntaxError ? "This is not valid JSON. " : ""}${error.message}.`);
  }
}

function objectIn(id) {
  const value = jsonIn(id);
  if (value !== undefined && !isObject(value)) refuse(id, "This must be an object, in braces.");
  return value;
}

/** One tool or a whole request may stand for a list, and a bare function for a tool. */
export function toolFields() {
  const given = jsonIn("tools");
  const listed = [given?.tools ?? given ?? []].flat();
  const tool_choice = byId("tool_choice").value;
  if (!listed.every(isObject)) refuse("tools", "This must be a list of objects, one for each tool.");
  if (!listed.length && tool_choice === "required")
    refuse("tool_choice", "A call is required, but there are no tools.");
  const tools = listed.map(({ type = "function", ...rest }) =>
    rest.function ? { type, ...rest } : { type, function: rest },
  );
  return tools.length ? { tools, tool_choice } : {};
}

/** Pasted from a request, a schema may still be in its wrappings, which as a schema would allow anything. */
function formatOf(given, outer = {}) {
  if (given.type === "json_object" && !given.schema) return given;
  const wrapper = SCHEMA_WRAPPERS.find((name) => isObject(given[name]));
  if (wrapper && !given.properties) return formatOf(given[wrapper], given);
  if (!Object.keys(given).some((name) => SCHEMA_KEYWORDS.test(name)))
    refuse("schema", "This has no keyword such as 'type' or 'properties', so it would allow any reply.");
  const { name = "reply", description, strict } = outer;
  return { type: "json_schema", json_schema: withoutBlanks({ name, description, strict, schema: given }) };
}

function schemaFields() {
  const given = objectIn("schema");
  return given ? { response_format: formatOf(given) } : {};
}

/** `own` holds the task's fields. */
export function generationFields(own) {
  const numbers = [...byId("sampling").querySelectorAll("input")].map(({ id }) => [id, numberIn(id)]);
  const stop = byId("stop-strings").value.split("\n").filter(Boolean);
  const fields = withoutBlanks({
    ...Object.fromEntries(numbers),
    stop: stop.length ? stop : "",
    ...schemaFields(),
    ...own,
  });
  const extra = objectIn("extra") ?? {};
  for (const name of Object.keys(extra)) {
    if (SET_BY_THE_PAGE.includes(name)) refuse("extra", `'${name}' cannot be set in the playground.`);
    if (Object.hasOwn(fields, name)) refuse("extra", `'${name}' is also set above. Keep one.`);
  }
  // With running totals, a reply that is stopped has its figures too.
  return { ...fields, ...extra, stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } };
}

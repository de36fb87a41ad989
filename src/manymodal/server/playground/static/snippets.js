// A request as a curl command or a Python program. The key is read from a variable, never written out.

const KEY = "MANYMODAL_API_KEY";
const SAMPLING =
  "model stream stream_options max_tokens temperature top_p seed stop presence_penalty frequency_penalty";
// The SDK's method for each route, and the fields that it takes by name. The rest go in extra_body.
const METHODS = {
  "chat/completions": ["chat.completions", `${SAMPLING} messages tools tool_choice response_format reasoning_effort`],
  completions: ["completions", `${SAMPLING} prompt`],
  embeddings: ["embeddings", "model input dimensions"],
  "audio/transcriptions": ["audio.transcriptions", "model file prompt response_format language"],
  "audio/translations": ["audio.translations", "model file prompt response_format"],
};
const PRINT_CHAT = `for chunk in reply:
    for choice in chunk.choices:
        print(choice.delta.content or "", end="", flush=True)`;
const PRINT_CALLS = `
        for call in choice.delta.tool_calls or []:
            print(call.function.name or "", call.function.arguments, sep="", end="", flush=True)`;
const PRINT_COMPLETION = PRINT_CHAT.replace('choice.delta.content or ""', "choice.text");
const LINE_WIDTH = 88;

const quoted = (word) => `'${word.replaceAll("'", "'\\''")}'`;

function formFlag([name, value]) {
  if (!(value instanceof File)) return `--form-string ${quoted(`${name}=${value}`)}`;
  return `--form ${quoted(`${name}=@"${value.name.replace(/["\\]/g, "\\$&")}"`)}`;
}

/** The body goes through standard input, since a picture is larger than an argument may be. */
export function curl({ route, json, form }, baseUrl, needsKey) {
  const body = json && `--data-binary @- <<'JSON'\n${JSON.stringify(json, null, 2)}\nJSON`;
  const lines = [
    `curl --no-buffer --globoff ${quoted(`${baseUrl}/${route}`)}`,
    ...(needsKey ? [`-H "Authorization: Bearer $${KEY}"`] : []),
    ...(json ? ["-H 'Content-Type: application/json'", body] : Object.entries(form).map(formFlag)),
  ];
  return `${lines.join(" \\\n  ")}\n`;
}

function literal(value, indent) {
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (value instanceof File) return `open(${JSON.stringify(value.name)}, "rb")`;
  if (typeof value !== "object") return JSON.stringify(value);
  const inner = `${indent}    `;
  const [open, close] = Array.isArray(value) ? "[]" : "{}";
  const items = Object.entries(value).map(
    ([key, item]) => (open === "{" ? `${JSON.stringify(key)}: ` : "") + literal(item, inner),
  );
  const flat = `${open}${items.join(", ")}${close}`;
  if (flat.length + indent.length <= LINE_WIDTH && !flat.includes("\n")) return flat;
  return `${open}\n${items.map((item) => `${inner}${item},\n`).join("")}${indent}${close}`;
}

function printing(route, fields) {
  if (route === "chat/completions") return PRINT_CHAT + (fields.tools ? PRINT_CALLS : "");
  if (route === "completions") return PRINT_COMPLETION;
  return route === "embeddings" ? "print([item.embedding for item in reply.data])" : "print(reply)";
}

/** For a route that OpenAI's SDK has no method for. */
function plainPython({ route, json }, baseUrl, needsKey) {
  return [
    ...(needsKey ? ["import os", ""] : []),
    "import httpx",
    "",
    "reply = httpx.post(",
    `    ${JSON.stringify(`${baseUrl}/${route}`)},`,
    ...(needsKey ? [`    headers={"Authorization": "Bearer " + os.environ["${KEY}"]},`] : []),
    `    json=${literal(json, "    ")},`,
    "    timeout=None,",
    ")",
    "print(reply.json())",
    "",
  ].join("\n");
}

export function python({ route, json, form }, baseUrl, needsKey) {
  if (!METHODS[route]) return plainPython({ route, json }, baseUrl, needsKey);
  const [method, names] = METHODS[route];
  const fields = Object.entries(json ?? form);
  const isNamed = ([name]) => names.split(" ").includes(name);
  const others = fields.filter((field) => !isNamed(field));
  const named = [...fields.filter(isNamed), ...(others.length ? [["extra_body", Object.fromEntries(others)]] : [])];
  return [
    ...(needsKey ? ["import os", ""] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${JSON.stringify(baseUrl)}, api_key=${needsKey ? `os.environ["${KEY}"]` : '"none"'})`,
    `reply = client.${method}.create(`,
    ...named.map(([name, value]) => `    ${name}=${literal(value, "    ")},`),
    ")",
    printing(route, json ?? form),
    "",
  ].join("\n");
}

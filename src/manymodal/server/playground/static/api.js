// Talks to the daemon. A request is {route, json} or {route, form}, and paths are relative, to work behind a proxy.
// It may have `places`, which gives the user's name for each of its parts, such as a file's for messages[0].content[1].

import { Problem } from "./problems.js";
import { recall, remember } from "./storage.js";

// The server hangs up on a larger body, which a browser reports as a network failure.
export const BODY_MIB = 72;

const RENDER_MS = { markdown: 15_000, picture: 120_000 };

const rendering = {};
let key = recall("key") ?? "";

export const hasKey = () => Boolean(key);
export const baseUrl = () => new URL("v1", document.baseURI).href;

export function setKey(value) {
  remember("key", (key = value));
}

function headers(key) {
  // A header holds bytes, and the server reads a key's as UTF-8.
  return key ? { authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};
}

async function call(route, options, offeredKey = key) {
  let response;
  try {
    const all = { ...headers(offeredKey), ...options.headers };
    response = await fetch(`${baseUrl()}/${route}`, { ...options, headers: all });
  } catch (error) {
    throw error.name === "AbortError" ? error : new Problem("The server cannot be reached. Check that it is running.");
  }
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  const message = error?.message ?? `The server answered ${response.status} ${response.statusText}.`;
  throw new Problem(message, { status: response.status, code: error?.code });
}

export async function listModels(offeredKey = key) {
  return (await (await call("models", { cache: "no-store" }, offeredKey)).json()).data;
}

/** Has the server render markdown or a picture. One of each goes at a time, since the server queues only so many. */
export function render(kind, body) {
  const ask = () =>
    call(`../playground/${kind}`, { method: "POST", body, signal: AbortSignal.timeout(RENDER_MS[kind]) });
  return (rendering[kind] = Promise.resolve(rendering[kind]).then(ask, ask));
}

export function post({ route, json, form }, signal) {
  if (form) {
    const body = new FormData();
    for (const [name, value] of Object.entries(form)) body.append(name, value);
    return call(route, { method: "POST", body, signal });
  }
  const body = JSON.stringify(json);
  if (body.length > BODY_MIB << 20) {
    throw new Problem(`With its files this request is over ${BODY_MIB} MiB. Remove a file, or start a new chat.`);
  }
  return call(route, { method: "POST", body, signal, headers: { "content-type": "application/json" } });
}

/** The chunks of a stream. One that ends without [DONE] is a failure, not a short reply. */
export async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const broken = new Problem("The connection closed before the reply was finished.");
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch((error) => {
      throw error.name === "AbortError" ? error : broken;
    });
    if (done) throw broken;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Problem(chunk.error.message, { code: chunk.error.code });
      yield chunk;
    }
  }
}

// Keeps threads in the browser. Files are stored apart, so that saving a growing reply does not copy them again.

import { newId } from "./dom.js";
import { readMedia } from "./media.js";
import { Problem } from "./problems.js";
import { titleOf } from "./thread.js";

// Of a record. One from a later release is listed, and never changed.
const VERSION = 1;

const lastSaved = new WeakMap();
let connection;
let queue = Promise.resolve();
let writing = Promise.resolve();

const filesOf = (id) => IDBKeyRange.bound([id], [id, []]);

function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

async function connect() {
  const request = indexedDB.open("manymodal");
  request.onupgradeneeded = () => ["threads", "files"].forEach((name) => request.result.createObjectStore(name));
  const database = await resultOf(request);
  database.onclose = database.onversionchange = () => {
    database.close();
    connection = null;
  };
  return database;
}

/** One at a time, and each either whole or not at all. */
function transact(mode, work) {
  const done = queue.then(async () => {
    const transaction = (connection ??= await connect()).transaction(["threads", "files"], mode);
    const ended = new Promise((resolve) => (transaction.oncomplete = transaction.onabort = resolve));
    const result = await work(transaction.objectStore("threads"), transaction.objectStore("files")).catch((error) => {
      if (!transaction.error) transaction.abort();
      throw transaction.error ?? error;
    });
    if ((await ended).type === "abort") throw transaction.error;
    return result;
  });
  queue = done.catch(() => {});
  return done;
}

function serialised({ id, revision, ...content }) {
  const files = new Map();
  const body = JSON.stringify(content, (name, value) => {
    if (!(value?.file instanceof File)) return value;
    files.set(value.id, value.file);
    return { storedFile: value.id };
  });
  return { body, files };
}

async function write(thread) {
  const { body, files: wanted } = serialised(thread);
  if (body === lastSaved.get(thread)) return false;
  const { id, revision } = await transact("readwrite", async (threads, files) => {
    const stored = await resultOf(threads.get(thread.id));
    const id = stored && stored.revision !== thread.revision ? newId() : thread.id;
    const record = { version: VERSION, id, revision: newId(), updated: Date.now(), title: titleOf(thread), body };
    if (thread.exchanges.length || wanted.size) threads.put(record, id);
    else threads.delete(id);
    for (const key of await resultOf(files.getAllKeys(filesOf(id)))) wanted.delete(key[1]) || files.delete(key);
    for (const [fileId, file] of wanted) files.put(file, [id, fileId]);
    return record;
  });
  const isCopy = id !== thread.id;
  Object.assign(thread, { id, revision });
  lastSaved.set(thread, body);
  return isCopy;
}

/** If another tab has changed it meanwhile, both are kept: this one takes a new id, and the result is true. */
export function saveThread(thread) {
  return (writing = writing.catch(() => {}).then(() => write(thread)));
}

/** Null if there is none. */
export async function loadThread(id) {
  const [record, keys, stored] = await transact("readonly", (threads, files) =>
    Promise.all([threads.get(id), files.getAllKeys(filesOf(id)), files.getAll(filesOf(id))].map(resultOf)),
  );
  if (!record) return null;
  if (record.version !== VERSION) throw new Problem("That conversation was saved by a later release of manymodal.");
  const items = await Promise.all(stored.map((file, index) => readMedia(file, keys[index][1])));
  const media = new Map(items.map((item) => [item.id, item]));
  const content = JSON.parse(record.body, (name, value) => media.get(value?.storedFile) ?? value);
  const thread = { id, revision: record.revision, ...content };
  lastSaved.set(thread, record.body);
  return thread;
}

/** The latest first. */
export async function listThreads() {
  const records = await transact("readonly", (threads) => resultOf(threads.getAll()));
  return records.sort((a, b) => b.updated - a.updated);
}

/** Resolves to a function that brings it back. */
export async function deleteThread(id) {
  await writing.catch(() => {});
  const thread = await loadThread(id).catch(() => null);
  await transact("readwrite", async (threads, files) => {
    threads.delete(id);
    files.delete(filesOf(id));
  });
  return thread && (() => saveThread({ ...thread }));
}

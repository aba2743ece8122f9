// Says why something failed, in the words of the page.

import { Failure } from "./api.js";
import { button, element, empty, fill, icon } from "./dom.js";
import { sentence } from "./format.js";

/** The server's messages name the API's fields, which the page calls by their labels. */
const LABELS = Object.entries({
  "the name in `\\w+`": "the name",
  "the (\\w+) has changed since this etag was read; read it again": "the $1 was changed elsewhere",
  "list several in partition_key_paths": "add a level for each",
  "each of partition_key_paths": "each partition key path",
  ", or list and query with skip_damaged": "",
  "; resume from the oldest cursor, \\S+": "",
  partition_key_path: "the partition key path",
  partition_key: "the partition key",
  expire_at_path: "the absolute deadline path",
  shard_count: "the number of shards",
  request_units_per_second: "request units per second",
  event_retention: "the time to keep expirations",
  key_only_events: "expirations that carry only the key",
  max_attempts: "the number of attempts",
  push_endpoint: "the webhook URL",
  push_secret: "the signing secret",
}).map(([words, label]) => ({ pattern: new RegExp(`(?<![\\w./@])${words}(?!\\w)`, "g"), label }));

/** What stands between quotes is the user's own text, and is left alone. @param {unknown} error */
export function explain(error) {
  const { message, code } = Failure.from(error);
  // A query's error repeats its words without quotes.
  if (code === "INVALID_ARGUMENT" && / at line \d+/.test(message)) return sentence(message);
  const reword = (/** @type {string} */ text) =>
    LABELS.reduce((reworded, { pattern, label }) => reworded.replace(pattern, label), text);
  const parts = message.split(/("(?:[^"\\]|\\.)*")/);
  return sentence(parts.map((part, place) => (place % 2 ? part : reword(part))).join(""));
}

/** @param {unknown} error @param {Child[]} actions */
export function problem(error, ...actions) {
  const { reason, retryDelay } = Failure.from(error);
  const wait = retryDelay ? ` Try again in ${Math.ceil(parseFloat(retryDelay))} s.` : "";
  const words = element("p", {}, explain(error) + wait, reason && element("code", {}, reason));
  return element("div", { className: "notice danger", role: "alert" }, icon("alert"), words, ...actions);
}

/** Why something could not be loaded. @param {unknown} error @param {() => unknown} retry */
export function obstacle(error, retry) {
  const { code } = Failure.from(error);
  if (code === "UNIMPLEMENTED") {
    const why = "The server keeps it on --admin-listen, which is a narrower address than this console's.";
    return empty("lock", "The control plane is not served here", `${why} Items and the feed still work.`);
  }
  if (code === "PERMISSION_DENIED") {
    return empty("lock", "Not allowed with this token", explain(error));
  }
  return empty("alert", "This could not be loaded", explain(error), button("Try again", retry));
}

/** Scrolls to the error, which may be far from what was clicked. @param {HTMLElement} errors @param {Child} shown */
export const report = (errors, shown) => fill(errors, shown).scrollIntoView({ block: "nearest" });

/** @type {WeakMap<HTMLElement, {work: () => Promise<unknown>, key: unknown}[]>} */
const queues = new WeakMap();

/**
 * Does `owner`'s work in the order that it was asked for, until a piece fails, and shows in `errors` why.
 * Work with the same `key` as the last that is unfinished comes from a double click, and is dropped.
 * @param {HTMLElement} owner @param {HTMLElement} errors @param {() => Promise<unknown>} work
 * @param {{key?: unknown, remedy?: (failure: Failure) => Child[]}} [options]
 */
export async function attempt(owner, errors, work, { key = work, remedy } = {}) {
  const queue = queues.get(owner) ?? [];
  if (queue.at(-1)?.key === key || queue.push({ work, key }) > 1) return;
  queues.set(owner, queue);
  owner.ariaBusy = "true";
  fill(errors);
  try {
    for (const each of queue) await each.work();
  } catch (error) {
    report(errors, problem(error, ...(remedy?.(Failure.from(error)) ?? [])));
  } finally {
    queues.delete(owner);
    owner.ariaBusy = null;
  }
}

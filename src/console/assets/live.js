// A live view over a feed: its state, its controls, and its latest entries with the newest on top.

import { repeat } from "./clock.js";
import { button, cardHead, changes, element, fill, icon, table, write } from "./dom.js";
import { KEPT_ENTRIES } from "./feed.js";
import * as format from "./format.js";

/**
 * @template Entry
 * @typedef {object} Kind
 * @property {string} noun What one entry is called.
 * @property {string} label The table's.
 * @property {string[][]} columns
 * @property {(entry: Entry) => Child[]} cells
 * @property {() => Child} waiting What stands there before the first entry.
 * @property {(failure: import("./api.js").Failure, retry: () => void) => Child} stopped
 */

/**
 * @template {FeedEntry} Entry
 * @param {Opened} opened @param {import("./feed.js").Feed<Entry>} feed @param {Kind<Entry>} kind @param {AbortSignal} signal
 */
export function liveView(opened, feed, { noun, label, columns, cells, waiting, stopped }, signal) {
  const [state, summary] = [element("span", { className: "pill state", role: "status" }), element("span", "muted")];
  const [body, placeholder, gap] = [element("tbody"), element("div"), element("p")];
  const list = element("div", "events feed", table(label, columns, body));
  const trimmed = element("div", "padded", element("div", "notice", icon("alert"), gap));
  /** @type {Map<Entry, HTMLElement>} */
  const rows = new Map();
  let [paused, following] = [false, new AbortController()];
  const isNew = changes();

  function connect() {
    following.abort();
    following = new AbortController();
    if (!paused && !document.hidden) feed.follow(AbortSignal.any([signal, following.signal]));
    show();
  }

  /** @param {boolean} fromOldest */
  function restart(fromOldest) {
    feed.rewind(fromOldest);
    paused = false;
    connect();
  }

  function show() {
    write(state, (state.dataset.state = paused ? "Paused" : feed.state));
    write(pause, paused ? "Resume" : "Pause");
    const latest = feed.received > KEPT_ENTRIES ? `, of which these are the last ${KEPT_ENTRIES}` : "";
    write(summary, `${format.count(feed.received, noun)} received${latest}`);
    const missed = Number.isNaN(feed.missed) ? `Some ${noun}s` : format.count(feed.missed, noun);
    write(gap, `${missed} passed out of retention before the feed could read on.`);
    [trimmed.hidden, list.hidden] = [feed.missed === 0, feed.entries.length === 0];
    list.classList.toggle("sharded", feed.isSharded || (opened.stats?.container.shardCount ?? 1) > 1);
    placeholder.hidden = !list.hidden && !feed.failure;
    if (isNew(feed.failure)) fill(placeholder, feed.failure ? stopped(feed.failure, connect) : waiting());

    const kept = new Set(feed.entries);
    for (const [entry, row] of rows) if (!kept.has(entry) && rows.delete(entry)) row.remove();
    /** @type {HTMLElement | null} */
    let older = null;
    for (const entry of kept) {
      /** @type {HTMLElement} */
      const row = rows.get(entry) ?? body.insertBefore(element("tr", "arrived", ...cells(entry)), older);
      rows.set(entry, (older = row));
    }
  }

  const pause = button("Pause", () => {
    paused = !paused;
    connect();
  });
  const controls = [
    button("Replay the log", () => restart(true), "plain"),
    button("Skip to now", () => restart(false), "plain"),
    pause,
  ];

  document.addEventListener("visibilitychange", connect, { signal });
  connect();
  repeat(200, signal, show);
  const note = element("span", "muted grow");
  const head = cardHead("Feed", state, note, ...controls);
  const card = element("section", "card", head, trimmed, placeholder, list, element("footer", "bar", summary));
  return { element: card, note, connect };
}

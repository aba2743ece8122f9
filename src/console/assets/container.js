// One container: its figures, and the tabs under them.

import { Failure, call } from "./api.js";
import { changesView } from "./changes.js";
import { observe, repeat, sleep } from "./clock.js";
import { containerLink, element, empty, fill, write } from "./dom.js";
import { explain } from "./errors.js";
import { expirationsView } from "./expirations.js";
import { Feed } from "./feed.js";
import * as format from "./format.js";
import { indexesView } from "./indexes.js";
import { itemsView } from "./items.js";
import { settingsView } from "./settings.js";
import { subscriptionsView } from "./subscriptions.js";

const TABS = [
  { path: "items", label: "Items", view: itemsView },
  { path: "expirations", label: "Expirations", view: expirationsView },
  { path: "changes", label: "Changes", view: changesView },
  { path: "subscriptions", label: "Subscriptions", view: subscriptionsView },
  { path: "indexes", label: "Indexes", view: indexesView },
  { path: "settings", label: "Settings", view: settingsView },
];

/** @type {[string, (stats: Stats) => [string, string]][]} */
const FIGURES = [
  ["Live items", (stats) => [format.number(stats.liveItemCount), format.bytes(stats.itemBytes)]],
  [
    "Expired",
    (stats) => [format.number(stats.expirationCount), `${format.number(stats.retainedExpirationCount)} in the log`],
  ],
  [
    "Purge backlog",
    ({ pendingPurgeCount, purgeLag }) => [
      format.number(pendingPurgeCount),
      pendingPurgeCount === "0" ? "caught up" : `${format.lag(parseFloat(purgeLag) * 1000)} behind`,
    ],
  ],
  [
    "Request units",
    ({ userRequestUnits, purgeRequestUnits }) => [
      format.number(Math.round(userRequestUnits)),
      `+ ${format.number(Math.round(purgeRequestUnits))} by the purge`,
    ],
  ],
];

/** @param {string} name @param {AbortSignal} signal */
export function containerView(name, signal) {
  const [mode, facts, content] = [element("span", { hidden: true }), element("span", "muted"), element("div")];
  const figures = FIGURES.map(([label, read]) => ({
    label,
    read,
    value: element("b", {}, "–"),
    note: element("small"),
  }));
  const tiles = figures.map(({ label, value, note }) =>
    element("div", {}, element("dt", {}, label), element("dd", {}, value, note)),
  );
  const summary = element("dl", "figures card", ...tiles);
  const links = TABS.map(({ path, label }) => element("a", { href: containerLink(name, path) }, label));
  const missing = element("div", { className: "card", hidden: true });
  const body = element(
    "div",
    "stack",
    summary,
    element("nav", { className: "tabs", ariaLabel: "Sections" }, ...links),
    content,
  );

  /** @type {Opened} */
  const opened = {
    name,
    refresh,
    adopt,
    expirations: new Feed("ExpirationService/WatchExpirations", name),
    changes: new Feed("ChangeFeedService/WatchChanges", name),
  };
  let [controlled, tabLife, tab] = [true, new AbortController(), TABS[0]];

  let reads = 0;

  /** @param {Container} container */
  function adopt(container) {
    if (opened.stats) opened.stats = { ...opened.stats, container };
    refresh();
  }

  async function refresh() {
    if (!controlled) return;
    const read = ++reads;
    try {
      const stats = await call("AdminService/GetContainerStats", { container: name }, signal);
      // A reply that a later one may have overtaken would bring old settings back.
      if (read !== reads) return;
      opened.stats = stats;
      const { defaultTimeToLive } = stats.container;
      observe(Date.parse(stats.readTime));
      Object.assign(mode, { hidden: false, className: defaultTimeToLive ? "pill on" : "pill" });
      write(mode, `TTL: ${format.ttlMode(defaultTimeToLive)}`);
      write(facts, `Partitioned by ${format.layout(stats.container)} · ${format.throughput(stats.container)}`);
      for (const { read, value, note } of figures) {
        const [figure, remark] = read(stats);
        write(value, figure);
        write(note, remark);
      }
      [body.hidden, missing.hidden] = [false, true];
    } catch (error) {
      const { isOutOfReach, code } = (opened.failure = Failure.from(error));
      [controlled, summary.hidden] = [!isOutOfReach, isOutOfReach];
      if (body.hidden || (code !== "NOT_FOUND" && code !== "INVALID_ARGUMENT")) return;
      fill(
        missing,
        empty("search", "No such container", explain(error), element("a", { href: "#/" }, "See all containers")),
      );
      [body.hidden, missing.hidden, mode.hidden] = [true, false, true];
    }
  }

  // The second reading comes soon, to tell whether the server's clock is running.
  const ready = refresh().then(() => opened.expirations.mark(opened.stats, signal));
  ready.then(() => sleep(200, signal)).then(() => repeat(1500, signal, refresh));
  signal.addEventListener("abort", () => tabLife.abort());

  /** @param {string} path @param {string} part */
  async function showTab(path, part) {
    tabLife.abort();
    const life = (tabLife = new AbortController());
    tab = TABS.find((each) => each.path === path) ?? TABS[0];
    links.forEach((link, place) => (link.ariaCurrent = TABS[place] === tab ? "page" : null));
    await ready;
    if (!life.signal.aborted) fill(content, tab.view(opened, life.signal, part));
  }

  const title = element("header", "title", element("h1", {}, name), mode, facts);
  return { element: element("div", "view", title, missing, body), showTab };
}

// A page of a container's items or of a query's rows, beside the editor.
//
// Listing costs request units, so a page is read only when asked for. The items on it are then kept fresh.

import { Failure, call, may } from "./api.js";
import { observe, repeat, sleep } from "./clock.js";
import { coloured } from "./code.js";
import { countdown, reason } from "./countdown.js";
import { mayDiscard, toast } from "./dialog.js";
import { Pager, button, element, empty, fill, form, icon, iconButton, table, write } from "./dom.js";
import { drafts } from "./drafts.js";
import { editor } from "./editor.js";
import { obstacle, problem, report } from "./errors.js";
import * as format from "./format.js";
import { keepFresh } from "./fresh.js";
import { glimpse, pretty } from "./json.js";
import { addressIn, identity } from "./keys.js";
import { planOf, queryInput } from "./plan.js";

const PAGE_SIZE = 25;
/** How many empty pages are passed over before the user is asked to go on. */
const EMPTY_PAGES = 10;
const COLUMNS = [
  ["Id"],
  ["Partition key", "optional"],
  ["Expires in", "remaining"],
  ["Reason", "reason"],
  ["Item", "spare"],
];

/** @param {Opened} opened @param {AbortSignal} signal */
export function itemsView(opened, signal) {
  const container = opened.name;
  const [results, errors, side] = [element("div", "results"), element("div", "padded"), element("div", "side")];
  const [text, plan] = [queryInput(run), element("div", "padded")];
  const pager = new Pager(load);
  /** @type {Map<string, ReturnType<typeof itemRow>>} */
  let rows = new Map();
  let [query, loading, editing, openings] = ["", new AbortController(), new AbortController(), 0];
  /** @type {ReturnType<typeof editor> | undefined} */
  let panel;

  /** @param {string} wanted */
  function run(wanted) {
    if (wanted !== text.value) fill(plan);
    [query, pager.tokens, text.value] = [wanted.trim(), [""], wanted];
    clear.hidden = !query;
    load();
  }

  async function showPlan() {
    const asked = text.value;
    const shown = await planOf(container, asked, signal).catch(problem);
    if (asked === text.value) fill(plan, shown);
  }

  /** @param {AbortSignal} until */
  async function readPage(until) {
    for (let pageToken = pager.token, charge = 0, pages = 1; ; pages++) {
      const request = { container, pageSize: PAGE_SIZE, pageToken };
      const reply = await (query
        ? call("ItemService/QueryItems", { ...request, query }, until)
        : call("ItemService/ListItems", request, until));
      const page = { items: [], rows: [], ...reply, requestCharge: (charge += reply.requestCharge) };
      pageToken = page.nextPageToken;
      if (page.items.length + page.rows.length > 0 || !pageToken || pages === EMPTY_PAGES) return page;
    }
  }

  async function load() {
    loading.abort();
    loading = new AbortController();
    const until = AbortSignal.any([signal, loading.signal]);
    results.ariaBusy = "true";
    try {
      const page = await readPage(until);
      const found = query ? format.count(page.rows.length, "row") : format.count(page.items.length, "item");
      pager.show(page.nextPageToken, `${found} · ${format.number(page.requestCharge)} RU`);
      rows = new Map(page.items.map((item) => [identity(item), itemRow(item, () => edit(item))]));
      const lines = query ? page.rows.map(queryRow) : [...rows.values()].map((row) => row.element);
      const shown = table(query ? "Rows" : "Items", query ? [["Row"]] : COLUMNS, element("tbody", {}, ...lines));
      fill(errors);
      fill(results, lines.length > 0 ? shown : nothing(page.nextPageToken));
      tick();
      const draft = !panel && drafts.take(container);
      if (draft) showEditor(draft, true);
    } catch (error) {
      if (until.aborted) return;
      if (Failure.from(error).isOutOfReach && drafts.take(container)) {
        toast("Your unsaved text was discarded, as this token may not read its container.");
      }
      const mistyped = query && Failure.from(error).code === "INVALID_ARGUMENT";
      rows.clear();
      pager.show("", "");
      fill(errors, mistyped && problem(error));
      fill(results, !mistyped && obstacle(error, load));
    }
    results.ariaBusy = null;
  }

  /** @param {string} next */
  function nothing(next) {
    if (next) return empty("search", "Nothing so far", "There is more to read. Choose Next to go on.");
    if (query) return empty("search", "No rows", "No live item matches. A query never sees an expired one.");
    if (pager.token) return empty("box", "No more items", "The previous page was the last.");
    const why = "Items that are written appear here with a countdown. Those that have expired are under Expirations.";
    return empty(
      "box",
      "No live items",
      why,
      button("Write an item", () => edit(), "primary"),
    );
  }

  /** @param {string} json */
  function queryRow(json) {
    const line = element("summary", "mono clip", ...coloured(glimpse(json)));
    const details = element("details", {}, line);
    details.ontoggle = () => {
      const address = addressIn(json, opened.stats?.container.partitionKeyPaths);
      const open = address && button("Edit this item", () => edit(address));
      if (details.children.length === 1) details.append(element("pre", {}, ...coloured(pretty(json))), open ?? "");
    };
    return element("tr", {}, element("td", {}, details));
  }

  /** Opens the item as it is now, or a new one. The last click wins. @param {Address} [address] */
  async function edit(address) {
    const [opening, asked] = [++openings, query + text.value];
    try {
      const request = { container, id: address?.id, partitionKey: address?.partitionKey };
      const base = address && (await call("ItemService/GetItem", request, signal)).item;
      // Asked after the read, as more may be typed during it.
      if (opening !== openings || !(await mayDiscard())) return;
      if (base) rows.get(identity(base))?.set(base);
      fill(errors);
      showEditor({ base }, asked === query + text.value);
    } catch (error) {
      if (opening !== openings || signal.aborted) return;
      if (!address || Failure.from(error).reason !== "ITEM_NOT_FOUND") return report(errors, problem(error));
      rows.get(identity(address))?.set(undefined);
      toast("That item has expired or was deleted.");
    }
  }

  /** @param {Draft} draft @param {boolean} focus Not while the user is typing a query. */
  function showEditor(draft, focus) {
    const opener = /** @type {HTMLElement | null} */ (document.activeElement);
    editing.abort();
    const life = (editing = new AbortController());
    const close = () => {
      if (life.signal.aborted) return;
      life.abort();
      panel = undefined;
      fill(side);
      (opener?.isConnected ? opener : text).focus();
    };
    const until = AbortSignal.any([signal, life.signal]);
    panel = editor(opened, draft, { changed, close }, until);
    drafts.offer(container, panel.unsaved, until);
    fill(side, panel.element);
    if (focus) panel.focus();
  }

  /** @param {Item} [item] Absent after a delete. */
  function changed(item) {
    const row = item && rows.get(identity(item));
    if (row) row.set(item);
    else load();
    opened.refresh();
  }

  function tick() {
    const selected = panel?.item();
    for (const [key, row] of rows) row.tick(!!selected && key === identity(selected));
  }

  /** Without the control plane's figures, a query is the way to the server's time. */
  async function readClock() {
    if (opened.stats) return;
    const request = { container, query: "SELECT VALUE GetCurrentTimestamp()" };
    await call("ItemService/QueryItems", request, signal).then(
      ({ rows }) => observe(Number(rows[0])),
      () => {},
    );
  }

  const clear = Object.assign(
    iconButton("close", "Clear the query", () => (run(""), text.focus())),
    { hidden: true },
  );
  const search = form(
    "search grow",
    () => run(text.value),
    text,
    clear,
    element("button", {}, "Run"),
    button("Explain", showPlan, "plain"),
  );
  // A plan must not stand under a query that it is not of.
  text.oninput = () => fill(plan);
  const creator = button([icon("plus"), "New item"], () => edit(), "primary");
  const toolbar = element("header", "bar", search, iconButton("refresh", "Refresh", load), creator);
  toolbar.hidden = !may("read") && !may("write");

  pager.show("", "");
  load();
  repeat(250, signal, tick);
  keepFresh(opened, () => [...rows.values(), ...(panel ? [panel] : [])], signal);
  readClock()
    .then(() => sleep(200, signal))
    .then(() => repeat(5000, signal, readClock));
  return element("div", "split", element("section", "card list", toolbar, plan, errors, results, pager.element), side);
}

/** @param {Item} item @param {() => void} open */
function itemRow(item, open) {
  const [timer, why, body] = [countdown(), element("td", "muted clip reason"), element("td", "mono clip spare")];
  const row = element(
    "tr",
    "linked",
    element(
      "td",
      "clip",
      Object.assign(button(item.id, open, "cover"), { title: `${item.id}\n${format.partitionKey(item.partitionKey)}` }),
    ),
    element("td", "mono clip optional", format.partitionKey(item.partitionKey)),
    element("td", {}, timer.element),
    why,
    body,
  );
  let [gone, due] = [false, false];

  /** @param {Item | undefined} latest Absent if the server no longer has it. */
  function set(latest) {
    [item, gone, due] = [latest ?? item, !latest, false];
    row.classList.toggle("gone", gone);
    write(why, reason(item));
    if (body.textContent !== glimpse(item.json)) fill(body, ...coloured(glimpse(item.json)));
  }

  /** @param {boolean} selected */
  function tick(selected) {
    row.classList.toggle("selected", selected);
    due = timer.show(item, gone);
  }
  set(item);
  return { element: row, set, tick, item: () => item, isDue: () => due && !gone };
}

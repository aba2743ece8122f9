// The overview of all containers, and creating and deleting one.

import { Failure, call } from "./api.js";
import { repeat } from "./clock.js";
import { createDatabase, deleteDatabase, readDatabases } from "./databases.js";
import { ask, askToDelete, toast } from "./dialog.js";
import { Pager, button, changes, containerLink, element, empty, fill, icon, iconButton, table, write } from "./dom.js";
import { obstacle } from "./errors.js";
import { field, keyPathsField, opener, textInput, throughputField, ttlField } from "./fields.js";
import * as format from "./format.js";

const COLUMNS = [
  ["Name"],
  ["Time to Live"],
  ["Live items", "figure"],
  ["Purge backlog", "figure optional"],
  ["Throughput", "figure optional"],
  ["RU by requests", "figure optional"],
  ["RU by the purge", "figure optional"],
];

const PAGE_SIZE = 25;

/** @param {AbortSignal} signal @param {() => unknown} changed Called after a database is created or deleted. */
export function containersView(signal, changed) {
  const card = element("section", "card");
  const reload = () => (changed(), load());
  const creators = element(
    "div",
    "inline for-admins",
    button("New database", () => createDatabase().then(reload)),
    button([icon("plus"), "New container"], () => createContainer(), "primary"),
  );
  const pager = new Pager(load);
  /** @type {ReturnType<typeof row>[]} */
  let rows = [];
  let reads = 0;
  const isNew = changes();

  /** @param {Map<string, Container[]>} databases */
  function show(databases) {
    // A database without containers takes a line too, unless it is the default one.
    const lines = [...databases].flatMap(([database, containers]) => {
      const members = containers.length > 0 || database === format.DEFAULT_DATABASE ? containers : [undefined];
      return members.map((container) => ({ database, container }));
    });
    while (pager.tokens.length > 1 && Number(pager.token) >= lines.length) pager.tokens.pop();
    const end = Number(pager.token) + PAGE_SIZE;
    const page = lines.slice(Number(pager.token), end);
    const count = page.filter(({ container }) => container).length;
    pager.show(end < lines.length ? String(end) : "", format.count(count, "container"));
    if (!isNew(JSON.stringify([page, databases.size > 1]))) return;

    rows = [];
    const body = element("tbody");
    page.forEach(({ database, container }, place) => {
      if (databases.size > 1 && database !== page[place - 1]?.database)
        body.append(heading(database, !container, reload));
      if (container) body.append(rows[rows.push(row(container)) - 1].element);
    });
    if (lines.length === 0) fill(card, welcome());
    else if (card.contains(pager.element)) card.querySelector("tbody")?.replaceWith(body);
    else fill(card, table("Containers", COLUMNS, body), pager.element);
  }

  async function load() {
    const read = ++reads;
    try {
      const databases = await readDatabases(signal);
      if (read !== reads) return;
      show(databases);
    } catch (error) {
      const failure = Failure.from(error);
      creators.hidden = failure.isOutOfReach;
      // What is on show stays through a passing fault, and so does a name that is being typed.
      if ((card.contains(pager.element) && failure.isPassing) || !isNew(failure.message)) return;
      fill(card, obstacle(error, load), failure.isOutOfReach && opener("Container", containerLink));
      return;
    }
    // One at a time: a browser has only six connections to a host.
    for (const each of rows) await each.load(signal);
  }

  repeat(3000, signal, load);
  return element("div", "view", element("header", "title", element("h1", "grow", "Containers"), creators), card);
}

/** The line over a database's containers. @param {string} database @param {boolean} isEmpty @param {() => unknown} changed */
function heading(database, isEmpty, changed) {
  const remover = button("Delete", () => deleteDatabase(database).then(changed), "plain warning for-admins");
  const adder = iconButton("plus", `Create a container in ${database}`, () => createContainer(database));
  adder.classList.add("for-admins");
  const content = element(
    "div",
    "inline",
    icon("database"),
    element("strong", {}, database),
    element("span", "muted grow", isEmpty && "No containers"),
    database !== format.DEFAULT_DATABASE && Object.assign(remover, { ariaLabel: `Delete the database ${database}` }),
    adder,
  );
  return element("tr", "database", element("td", { colSpan: COLUMNS.length }, content));
}

/** @param {Container} container */
function row(container) {
  const cells = COLUMNS.slice(2).map(([, className]) => element("td", className));
  const [live, backlog, throughput, requests, purge] = cells;
  write(throughput, format.throughput(container));
  const link = element(
    "a",
    { className: "cover", href: containerLink(container.name), title: container.name },
    format.splitName(container.name)[1],
  );
  const name = element("td", {}, link, element("small", {}, format.layout(container)));

  /** @param {AbortSignal} signal */
  async function load(signal) {
    const stats = await call("AdminService/GetContainerStats", { container: container.name }, signal).catch(() => null);
    write(live, stats ? format.number(stats.liveItemCount) : "–");
    write(backlog, stats ? format.number(stats.pendingPurgeCount) : "–");
    write(requests, stats ? format.number(Math.round(stats.userRequestUnits)) : "–");
    write(purge, stats ? format.number(Math.round(stats.purgeRequestUnits)) : "–");
  }
  const mode = element(
    "span",
    container.defaultTimeToLive ? "pill on" : "pill",
    format.ttlMode(container.defaultTimeToLive),
  );
  return { element: element("tr", "linked", name, element("td", {}, mode), ...cells), load };
}

function welcome() {
  const text = "A container holds JSON items, one time-to-live setting for them, and a log of those that have expired.";
  return empty(
    "box",
    "No containers yet",
    text,
    button("Create your first container", () => createContainer(), "primary for-admins"),
  );
}

/** @param {string} [database] */
export async function createContainer(database) {
  const parent = textInput({ placeholder: format.DEFAULT_DATABASE, value: database ?? "" });
  const full = () => format.fullName(parent.value ? `${parent.value}/${name.value}` : name.value);
  const [name, paths] = [textInput({ required: true }), keyPathsField()];
  const deadline = textInput({ placeholder: "None", className: "mono" });
  const shards = element("input", { type: "number", min: "1", max: "64", placeholder: "1" });
  const [ttl, throughput] = [ttlField(undefined), throughputField(0)];
  const body = [
    element("div", "pair", field("Name", name), field("Database", parent, "It need not exist yet.")),
    paths.element,
    element(
      "div",
      "pair",
      field(
        "Absolute deadline path",
        deadline,
        "An item expires by the time that it holds here, also while TTL is off.",
      ),
      field("Shards", shards, "Each commits on its own. The paths and shards cannot be changed later."),
    ),
    element("div", "field", element("span", {}, "Time to Live"), ttl.element),
    throughput.element,
  ];
  const work = () =>
    call("AdminService/CreateContainer", {
      container: full(),
      partitionKeyPaths: paths.value(),
      expireAtPath: deadline.value,
      shardCount: Number(shards.value),
      defaultTimeToLive: ttl.value(),
      requestUnitsPerSecond: throughput.value(),
    });
  const here = location.hash;
  if (!(await ask({ title: "New container", body, action: "Create", work }))) return;
  if (location.hash === here) location.hash = containerLink(full());
  else toast("Container created");
}

/** @param {Container} container */
export async function deleteContainer({ name, etag }) {
  const loss =
    "still holds items, dead letters or unacknowledged expirations. They will be lost, and no subscriber is told.";
  const remove = (/** @type {boolean} */ force) =>
    call("AdminService/DeleteContainer", { container: name, etag, force });
  const here = location.hash;
  if (!(await askToDelete("container", name, loss, remove))) return;
  toast("Container deleted");
  if (location.hash === here || location.hash.startsWith(containerLink(name, ""))) location.hash = "#/";
}

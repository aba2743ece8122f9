// A container's secondary indexes, over the plan that they give a query.

import { Failure, call, may } from "./api.js";
import { repeat } from "./clock.js";
import { about, ask, toast } from "./dialog.js";
import { button, cardHead, changes, element, empty, fill, form, icon, table } from "./dom.js";
import { obstacle, problem } from "./errors.js";
import { checkbox, field, textInput } from "./fields.js";
import * as format from "./format.js";
import { planOf, queryInput } from "./plan.js";

const COLUMNS = [["Name"], ["Paths"], ["State", "wide"], ["Actions", "figure one-action"]];
/** @type {Record<string, string[]>} Each a label, its class and a remark. */
const STATES = {
  INDEX_STATE_BUILDING: ["Building", "pill busy", "Queries do not use it yet."],
  INDEX_STATE_READY: ["Ready", "pill on", ""],
  INDEX_STATE_FAILED: ["Failed", "pill failed", "It serves and enforces nothing. Delete it, and create it again."],
};

/** @param {Opened} opened @param {AbortSignal} signal */
export function indexesView({ name: container }, signal) {
  const [content, planner] = [element("div", "indexes"), plannerCard(container, signal)];
  const isNew = changes();
  let [reads, controlled] = [0, true];

  async function load() {
    const read = ++reads;
    try {
      const { indexes } = await call("AdminService/ListIndexes", { container }, signal);
      if (read !== reads || !isNew(JSON.stringify(indexes))) return;
      const rows = indexes.map((index) => row(index, () => deleteIndex(container, index).then(load)));
      const why = "An index makes queries faster, and never changes their rows. A unique one also refuses duplicates.";
      const list = table("Indexes", COLUMNS, element("tbody", {}, ...rows));
      fill(content, rows.length > 0 ? list : empty("search", "No indexes", why));
      planner.update();
    } catch (error) {
      const { isOutOfReach, isPassing, message } = Failure.from(error);
      [controlled, creator.hidden] = [!isOutOfReach, isOutOfReach];
      if (!(isPassing && content.querySelector("table")) && isNew(message)) fill(content, obstacle(error, load));
    }
  }

  const creator = button([icon("plus"), "New index"], () => createIndex(container).then(load), "primary for-admins");
  repeat(1500, signal, () => controlled && load());
  const list = element("section", "card", cardHead("Indexes", element("span", "grow"), creator), content);
  return element("div", "stack", list, may("read") && planner.element);
}

/** @param {Index} index @param {() => unknown} remove */
function row({ name, paths, unique, state, failure }, remove) {
  const [label, className, remark] = STATES[state];
  const remover = Object.assign(button("Delete", remove, "plain warning for-admins"), { ariaLabel: `Delete ${name}` });
  const remarks = [failure && format.sentence(failure), remark].filter(Boolean).join(" ");
  return element(
    "tr",
    {},
    element("td", {}, element("strong", {}, name), unique && element("small", {}, "Unique in each partition")),
    element("td", "mono", ...paths.map((path) => element("div", {}, path))),
    element("td", {}, element("span", className, label), remarks !== "" && element("small", {}, remarks)),
    element("td", "figure action", remover),
  );
}

/** @param {string} container @param {AbortSignal} signal */
function plannerCard(container, signal) {
  const [text, outcome] = [queryInput(submit), element("div", "padded")];
  /** @type {string | undefined} */
  let query;
  let reads = 0;

  /** @param {string} wanted */
  function submit(wanted) {
    query = wanted;
    update();
  }

  async function update() {
    if (query === undefined) return;
    const read = ++reads;
    const shown = await planOf(container, query, signal).catch(problem);
    if (read === reads) fill(outcome, shown);
  }

  const search = form("search grow", () => submit(text.value), text, element("button", {}, "Explain"));
  const head = cardHead("A query’s plan", element("span", "muted", "The query is not run."));
  return { element: element("section", "card", head, element("div", "bar", search), outcome), update };
}

/** @param {string} container */
async function createIndex(container) {
  const name = textInput({ required: true });
  const paths = element("textarea", { className: "mono", rows: 3, required: true, spellcheck: false });
  paths.placeholder = "/status\n/placedAt";
  const unique = checkbox("Unique: no two live items of a partition may have the same values", false);
  const hint = "One to a line, in the order in which it sorts by them. One may pass through an array: /tags/[]";
  const work = () =>
    call("AdminService/CreateIndex", {
      container,
      index: name.value,
      paths: paths.value.split("\n").flatMap((path) => path.trim() || []),
      unique: unique.input.checked,
    });
  const body = [field("Name", name), field("Paths", paths, hint), unique.element];
  if (await ask({ title: "New index", body, action: "Create", work })) toast("Index created");
}

/** @param {string} container @param {Index} index */
async function deleteIndex(container, { name, unique }) {
  const loss = `will be deleted. Queries keep their rows, and may cost more.${unique ? " Duplicates will be allowed." : ""}`;
  const work = () => call("AdminService/DeleteIndex", { container, index: name });
  const question = { title: "Delete this index?", body: [about(name, loss)], action: "Delete", danger: true, work };
  if (await ask(question)) toast("Index deleted");
}

// A container's change feed: its setting, and a live view over it.

import { call } from "./api.js";
import { repeat } from "./clock.js";
import { about, ask } from "./dialog.js";
import { button, changes, containerLink, element, empty, write } from "./dom.js";
import { obstacle } from "./errors.js";
import { eventCells } from "./event.js";
import { choices } from "./fields.js";
import * as format from "./format.js";
import { liveView } from "./live.js";

/** From the one that keeps least: each a value, its label and its meaning. */
const MODES = [
  ["CHANGE_FEED_OFF", "No feed", "No changes are kept. Expirations still are."],
  ["CHANGE_FEED_LATEST", "Latest versions", "Each live item as it is now, in the order of writing."],
  ["CHANGE_FEED_ALL_VERSIONS", "All versions", "Every write, delete and expiry, for as long as expirations are kept."],
];
/** @type {Record<string, string[]>} Each a label and its class. */
const CAUSES = {
  CHANGE_CAUSE_CREATE: ["Created", "pill on"],
  CHANGE_CAUSE_REPLACE: ["Replaced", "pill"],
  CHANGE_CAUSE_DELETE: ["Deleted", "pill failed"],
  CHANGE_CAUSE_EXPIRE: ["Expired", "pill busy"],
};
const COLUMNS = [
  ["Shard", "shard optional"],
  ["Number", "sequence optional"],
  ["Id and item"],
  ["Recorded", "instant optional"],
  ["Cause", "figure cause"],
];

/** @param {Container} container */
const modeOf = ({ changeFeed }) => MODES.findIndex(([value]) => value === changeFeed);

/** @param {Change} change */
function cells(change) {
  const [cause, className] = CAUSES[change.cause];
  return [
    ...eventCells(change),
    element("td", { className: "muted optional", title: change.recordTime }, format.instant(change.recordTime)),
    element("td", "figure", element("span", className, cause)),
  ];
}

/** @param {Opened} opened @param {AbortSignal} signal */
export function changesView(opened, signal) {
  /** @type {import("./live.js").Kind<Change>} */
  const kind = {
    noun: "change",
    label: "Changes",
    columns: COLUMNS,
    cells,
    waiting: () =>
      empty(
        "refresh",
        "Waiting for an item to change",
        "Each change that is read costs as many request units as a get.",
      ),
    stopped(failure, retry) {
      if (failure.reason !== "CHANGE_FEED_OFF") return obstacle(failure, retry);
      const settings = element(
        "a",
        { className: "for-admins", href: containerLink(opened.name, "settings") },
        "Turn it on",
      );
      const why = "With it on, readers can follow the writes to this container’s items.";
      return empty("refresh", "The change feed is off", why, opened.stats ? settings : button("Try again", retry));
    },
  };
  const view = liveView(opened, opened.changes, kind, signal);

  // A watch reads what the container kept when it began, so a new setting needs a new one.
  const isNew = changes();
  isNew(opened.stats?.container.changeFeed);
  repeat(250, signal, () => {
    const container = opened.stats?.container;
    write(view.note, container && modeOf(container) > 0 ? MODES[modeOf(container)][1] : "");
    if (isNew(container?.changeFeed)) view.connect();
  });
  return view.element;
}

/** @type {import("./card.js").SettingsForm<number>} */
export const CHANGE_FEED = {
  title: "Change feed",
  stored: modeOf,

  build(container) {
    const options = MODES.map(([, ...words]) => words);
    const mode = choices("Change feed", options, modeOf(container));
    return { fields: [mode.element], value: mode.chosen };
  },

  async save(container, mode) {
    /** @type {Container | undefined} */
    let saved;
    const work = async () => {
      const request = { container: container.name, etag: container.etag, changeFeed: MODES[mode][0] };
      ({ container: saved } = await call("AdminService/UpdateContainer", request));
    };
    const loss =
      mode > 0
        ? "will keep only the latest version of each live item. Earlier versions, deletes and expiries leave its feed for good, and readers of all versions are stopped."
        : "will discard its change feed for good, and its readers are stopped. Its items and expirations stay.";
    const question = { title: "Discard changes that are kept?", body: [about(container.name, loss)], danger: true };
    await (mode < modeOf(container) ? ask({ ...question, action: "Discard and save", work }) : work());
    return saved;
  },
};

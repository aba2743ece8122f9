// The live feed of a container's expirations.

import { element, empty } from "./dom.js";
import { obstacle } from "./errors.js";
import { EVENT_COLUMNS, eventCells } from "./event.js";
import * as format from "./format.js";
import { liveView } from "./live.js";

/** @type {import("./live.js").Kind<Expiration>} */
const EXPIRATIONS = {
  noun: "expiration",
  label: "Expirations",
  columns: [...EVENT_COLUMNS, ["Deadline", "instant optional"], ["Lag", "figure lag"]],
  cells(expiration) {
    const { item, recordTime } = expiration;
    const deadline = item.expireTime ?? recordTime;
    return [
      ...eventCells(expiration),
      element("td", { className: "muted optional", title: deadline }, format.instant(deadline)),
      element("td", "figure", format.lag(Date.parse(recordTime) - Date.parse(deadline))),
    ];
  },
  waiting: () =>
    empty(
      "clock",
      "Waiting for an item to expire",
      "Each one appears here as it was last written, with how long after its deadline it was recorded.",
    ),
  stopped: obstacle,
};

/** @param {Opened} opened @param {AbortSignal} signal */
export const expirationsView = (opened, signal) => liveView(opened, opened.expirations, EXPIRATIONS, signal).element;

// An expiration or a change in a table, be it a feed's or a subscription's.

import { coloured } from "./code.js";
import { element, fact } from "./dom.js";
import * as format from "./format.js";
import { glimpse, pretty } from "./json.js";

const KEPT_CHARACTERS = 16_000;

/** The first shows only in a table whose parent has the class `sharded`. */
export const EVENT_COLUMNS = [["Shard", "shard optional"], ["Sequence", "sequence optional"], ["Id and item"]];

/** Drops the part of a long item that is never shown. @param {FeedEntry} entry */
export function shorten({ item }) {
  // A bare slice would keep all of the text alive.
  if (item.json.length > KEPT_CHARACTERS) item.json = structuredClone(item.json.slice(0, KEPT_CHARACTERS));
}

/** @param {Expiration | Change} entry */
export function eventCells(entry) {
  shorten(entry);
  const { shard, cursor, item, recordTime, damaged } = entry;
  const line = element(
    "summary",
    "clip",
    element("strong", {}, item.id),
    element("span", "mono muted", glimpse(item.json)),
  );
  const details = element("details", {}, line);
  details.ontoggle = () => {
    if (details.children.length > 1) return;
    const text = item.json.length >= KEPT_CHARACTERS ? `${pretty(item.json)}\n… (cut short)` : pretty(item.json);
    const facts = element(
      "dl",
      "facts",
      ...fact("Id", item.id),
      ...fact("Partition key", element("span", "mono", format.partitionKey(item.partitionKey))),
      ...fact("Recorded", format.instant(recordTime)),
      ...fact("Cursor", element("span", "mono", cursor)),
    );
    const absence = damaged ? "This item's stored JSON is damaged." : "This expiration carries only the key.";
    details.append(facts, element("pre", {}, ...(text ? coloured(text) : [absence])));
  };
  return [
    element("td", "muted shard optional", String(shard)),
    element("td", "muted optional", format.number("sequence" in entry ? entry.sequence : entry.number)),
    element("td", {}, details),
  ];
}

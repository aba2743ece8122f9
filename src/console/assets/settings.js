// A container's settings.

import { call } from "./api.js";
import { settingsCard } from "./card.js";
import { CHANGE_FEED } from "./changes.js";
import { repeat } from "./clock.js";
import { deleteContainer } from "./containers.js";
import { about, ask } from "./dialog.js";
import { button, changes, element, fill } from "./dom.js";
import { obstacle } from "./errors.js";
import { checkbox, durationInput, field, throughputField } from "./fields.js";
import * as format from "./format.js";
import { timeToLive } from "./ttl.js";

/** @param {Opened} opened @param {AbortSignal} signal */
export function settingsView(opened, signal) {
  const view = element("div", "stack");
  const isNew = changes();
  repeat(250, signal, () => {
    const { stats, failure } = opened;
    if (!isNew(stats ? "" : failure?.message)) return;
    if (!stats) return fill(view, element("section", "card", obstacle(failure, opened.refresh)));
    const latest = () => (opened.stats ?? stats).container;
    fill(
      view,
      settingsCard(opened, latest, timeToLive(latest), signal),
      settingsCard(opened, latest, OTHERS, signal),
      settingsCard(opened, latest, CHANGE_FEED, signal),
      removal(latest),
    );
  });
  return view;
}

/** @type {import("./card.js").SettingsForm<{budget: number, retention: number, keyOnly: boolean}>} */
const OTHERS = {
  title: "Throughput and expirations",
  stored: ({ requestUnitsPerSecond, eventRetention, keyOnlyEvents }) => ({
    budget: requestUnitsPerSecond,
    retention: Math.round(parseFloat(eventRetention)),
    keyOnly: keyOnlyEvents,
  }),

  build(container) {
    const stored = OTHERS.stored(container);
    const throughput = throughputField(stored.budget);
    const retention = durationInput("Keep expirations for", stored.retention);
    const keyOnly = checkbox("Expirations carry only the item’s key, and not its JSON", stored.keyOnly);
    const hint = "How far back a subscriber can resume. It applies to recorded ones too.";
    const kept = field("Keep expirations for", retention.element, hint);
    return {
      fields: [element("div", "pair", throughput.element, kept), keyOnly.element],
      value: () => ({ budget: throughput.value(), retention: retention.value(), keyOnly: keyOnly.input.checked }),
    };
  },

  async save(container, { budget, retention, keyOnly }) {
    const before = OTHERS.stored(container).retention;
    /** @type {Container | undefined} */
    let saved;
    const work = async () => {
      ({ container: saved } = await call("AdminService/UpdateContainer", {
        container: container.name,
        etag: container.etag,
        requestUnitsPerSecond: budget,
        eventRetention: retention === before ? undefined : `${retention}s`,
        keyOnlyEvents: keyOnly,
      }));
    };
    const loss =
      `keeps expirations for ${format.duration(before)}. All that are older than ${format.duration(retention)} ` +
      "will be erased for good, unless a subscription still holds them. No watch or seek can go back to them." +
      (container.changeFeed === "CHANGE_FEED_ALL_VERSIONS" ? " The change feed loses its older changes too." : "");
    const question = {
      title: "Erase older expirations?",
      body: [about(container.name, loss)],
      action: "Erase and save",
    };
    await (retention > 0 && retention < before ? ask({ ...question, danger: true, work }) : work());
    return saved;
  },
};

/** @param {() => Container} latest */
function removal(latest) {
  const what = element("p", "muted grow", "Deleting the container removes its items, expirations and subscriptions.");
  return element(
    "section",
    "card bar for-admins",
    what,
    button("Delete container", () => deleteContainer(latest()), "warning"),
  );
}

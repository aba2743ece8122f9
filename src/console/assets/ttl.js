// A container's Time to Live, with what a change of it would do.
//
// The count before Save is only a preview. Save never starts with `force`: it is the server's
// refusal, and the count in it, that brings up the question.

import { call } from "./api.js";
import { repeat, sleep } from "./clock.js";
import { about, askToLose, refusedCount } from "./dialog.js";
import { changes, element, fill } from "./dom.js";
import { explain } from "./errors.js";
import { ttlField } from "./fields.js";
import { HORIZONS, forecast } from "./forecast.js";
import * as format from "./format.js";

/** @param {string} container @param {number | undefined} seconds @param {{etag?: string, force?: boolean, validateOnly?: boolean}} options @param {AbortSignal} [signal] */
function change(container, seconds, options, signal) {
  if (seconds === undefined) return call("AdminService/RemoveDefaultTimeToLive", { container, etag: options.etag });
  if (seconds === -1) return call("AdminService/ResetDefaultTimeToLive", { container, ...options }, signal);
  return call("AdminService/SetDefaultTimeToLive", { container, ...options, seconds }, signal);
}

/** @param {() => Container} latest @returns {import("./card.js").SettingsForm<number | undefined>} */
export const timeToLive = (latest) => ({
  title: "Time to Live",
  stored: (container) => container.defaultTimeToLive,
  build: (container, signal) => build(container, latest, signal),
  save,
});

/** @param {Container} container @param {number | undefined} seconds */
async function save({ name, etag }, seconds) {
  /** @type {Container | undefined} */
  let saved;
  const apply = async (/** @type {boolean} */ force) =>
    (saved = (await change(name, seconds, { etag, force })).container);
  await askToLose(
    () => refusedCount(apply(false), "expiring_item_count"),
    () => apply(true),
    (count) => {
      const items = format.count(count, "item");
      const why = `has ${items} whose life the new setting would end at once. Changing it again does not bring any back.`;
      return { action: `Expire ${items}`, body: about(name, why) };
    },
  );
  return saved;
}

/** @param {Container} first @param {() => Container} latest @param {AbortSignal} signal */
function build(first, latest, signal) {
  const ttl = ttlField(first.defaultTimeToLive);
  const [effect, cap, picture] = [element("p", { role: "status" }), element("p", "muted"), element("div", "picture")];
  const spans = HORIZONS.map((seconds) =>
    element("option", { value: String(seconds) }, `Next ${format.duration(seconds)}`),
  );
  const fit = element("option", { value: "" }, "Until the last expiry");
  const horizon = element("select", { className: "for-all", ariaLabel: "Forecast horizon" }, fit, ...spans);
  let previewing = new AbortController();

  /** @param {string} className @param {string} text */
  const say = (className, text) =>
    effect.textContent !== text && Object.assign(effect, { className, textContent: text });

  /** @param {number} pause For typing to end. */
  async function preview(pause) {
    previewing.abort();
    previewing = new AbortController();
    const [until, container] = [AbortSignal.any([signal, previewing.signal]), latest()];
    const { name, expireAtPath } = container;
    cap.hidden = !expireAtPath;
    cap.textContent = `In every mode, an item with a deadline at ${expireAtPath} expires by then.`;
    await sleep(pause, until);
    try {
      const proposed = ttl.value();
      if (proposed === container.defaultTimeToLive) say("muted", "This is the present setting.");
      else if (proposed === undefined) {
        const rest = expireAtPath
          ? "Items will expire only at their absolute deadlines."
          : "No more items will expire.";
        say("", `${rest} Those that already have stay expired.`);
      } else {
        const { expiringItemCount = "0" } = await change(name, proposed, { validateOnly: true }, until);
        if (expiringItemCount === "0") say("", "No items would expire at once.");
        else say("warning", `${format.count(expiringItemCount, "item")} would expire at once.`);
      }
      fill(picture, ...(await forecast(container, proposed, Number(horizon.value), until)));
    } catch (error) {
      if (!until.aborted) say("warning", explain(error));
    }
  }

  ttl.element.oninput = horizon.oninput = () => {
    say("muted", "Checking…");
    preview(200);
  };
  const isNew = changes();
  isNew(first.etag);
  repeat(250, signal, () => void (isNew(latest().etag) && preview(0)));
  repeat(15_000, signal, async () => {
    const began = performance.now();
    await preview(0);
    // A forecast of millions of items takes seconds, and an open page must not keep the server at it.
    await sleep(10 * (performance.now() - began), signal);
  });
  const head = element("div", "inline", element("h3", "grow", "Forecast, if no item is written again"), horizon);
  return { fields: [ttl.element, cap, head, picture], status: effect, value: ttl.value };
}

// A form over some of a container's settings, which follows changes that are made elsewhere.

import { may } from "./api.js";
import { repeat } from "./clock.js";
import { toast } from "./dialog.js";
import { button, cardHead, element, fill, form, notice } from "./dom.js";
import { attempt } from "./errors.js";

/** @param {unknown} one @param {unknown} other */
const same = (one, other) => JSON.stringify(one) === JSON.stringify(other);

/**
 * @template Value
 * @typedef {object} SettingsForm
 * @property {string} title
 * @property {(container: Container) => Value} stored The settings that the form is about.
 * @property {(container: Container, signal: AbortSignal) => {fields: Child[], status?: Child, value: () => Value}} build
 * @property {(container: Container, value: Value) => Promise<Container | undefined>} save Nothing if the user declines.
 */

/**
 * @template Value
 * @param {Opened} opened @param {() => Container} latest @param {SettingsForm<Value>} settings @param {AbortSignal} signal
 */
export function settingsCard(opened, latest, { title, stored, build, save }, signal) {
  const [content, footer, errors] = [
    element("div", "stack content"),
    element("footer", "bar for-admins"),
    element("div"),
  ];
  const saver = element("button", { className: "primary", ariaLabel: `Save ${title}` }, "Save");
  const reloader = () => button("Load the latest", () => opened.refresh().then(reset));
  const stale = notice("This was changed elsewhere while you were editing it.", reloader());
  /** The version that the fields came from. Its etag guards the change. */
  let base = latest();
  let [life, value] = [new AbortController(), () => stored(base)];

  function reset() {
    life.abort();
    [base, life, stale.hidden] = [latest(), new AbortController(), true];
    const built = build(base, AbortSignal.any([signal, life.signal]));
    value = built.value;
    fill(content, stale, ...built.fields, fill(errors));
    fill(footer, saver, built.status);
    if (may("admin")) return;
    for (const input of content.querySelectorAll("input, select:not(.for-all)")) input.setAttribute("disabled", "");
  }

  /** Whether the fields hold these settings. @param {Container} container */
  function holds(container) {
    try {
      return same(value(), stored(container));
    } catch {
      return false;
    }
  }

  function follow() {
    if (card.ariaBusy || latest().etag === base.etag) return;
    if (same(stored(latest()), stored(base)) || holds(latest())) [base, stale.hidden] = [latest(), true];
    else if (holds(base)) reset();
    else stale.hidden = false;
  }

  function submit() {
    follow();
    // The fields are read now, as the work may have to wait for a save before it.
    const wanted = new Promise((resolve) => resolve(value()));
    // Work that is dropped as a repeat never awaits it.
    wanted.catch(() => {});
    const work = async () => {
      const saved = await save(base, await wanted);
      if (!saved) return;
      opened.adopt((base = saved));
      toast("Settings saved");
    };
    const inputs = /** @type {HTMLInputElement[]} */ ([...content.querySelectorAll("input, select")]);
    const key = JSON.stringify(inputs.map((input) => [input.value, input.checked]));
    attempt(card, errors, work, { key, remedy: ({ code }) => [code === "ABORTED" && stale.hidden && reloader()] });
  }

  /** @type {HTMLElement} */
  const card = form("card", submit, cardHead(title), content, footer);
  reset();
  repeat(250, signal, follow);
  return card;
}

// One subscription: its settings and figures, over what it holds.

import { Failure, call } from "./api.js";
import { backlogCard } from "./backlog.js";
import { repeat } from "./clock.js";
import { button, changes, containerLink, element, fact, fill, write } from "./dom.js";
import { obstacle } from "./errors.js";
import * as format from "./format.js";
import { deleteSubscription, editSubscription, seekSubscription } from "./subscription-dialogs.js";

/** @type {{label: string, className: string, read: (of: Subscription) => string, isAlarming?: (of: Subscription) => boolean}[]} */
export const FIGURES = [
  { label: "Backlog", className: "figure", read: (of) => format.number(of.backlogCount) },
  { label: "Delivered", className: "figure optional", read: (of) => format.number(of.deliveredCount) },
  {
    label: "Oldest",
    className: "figure optional",
    read: ({ oldestEventAge }) => (oldestEventAge ? format.span(parseFloat(oldestEventAge) * 1000) : "–"),
  },
  {
    label: "Dead letters",
    className: "figure",
    read: (of) => format.number(of.deadLetterCount),
    isAlarming: (of) => of.deadLetterCount !== "0",
  },
  { label: "Dropped", className: "figure optional", read: (of) => format.number(of.droppedCount) },
];

/** @param {Subscription} subscription @returns {string[][]} Each a label, a text and its class. */
function terms({ filter, maxAttempts, maxBacklogAge, pushEndpoint }) {
  const limit = maxAttempts ? `${format.number(maxAttempts)}, and then it is a dead letter` : "No limit";
  const age = maxBacklogAge && format.duration(Math.round(parseFloat(maxBacklogAge)));
  return [
    pushEndpoint ? ["Webhook", pushEndpoint, "mono"] : ["Delivery", "Workers pull"],
    filter ? ["Filter", filter, "mono"] : ["Filter", "None"],
    ["Attempts", limit],
    ...(age ? [["Dropped after", age]] : []),
  ];
}

/** How a webhook is doing, by the first expirations of its backlog. @param {Held[]} first */
function webhookStatus(first) {
  const failed = first.find(({ reason }) => reason);
  if (!failed) return ["Status", first.length > 0 ? "Posting" : "No post is waiting"];
  return ["Status", `Failing, after ${format.count(failed.attemptCount, "attempt")}: ${failed.reason}`, "warning"];
}

/** @param {Opened} opened @param {string} name @param {AbortSignal} signal */
export function subscriptionView(opened, name, signal) {
  const address = { container: opened.name, subscription: name };
  const list = containerLink(opened.name, "subscriptions");
  const [facts, trouble] = [element("dl", "facts"), element("div")];
  const values = FIGURES.map(() => element("b"));
  const tiles = FIGURES.map(({ label }, place) =>
    element("div", {}, element("dt", {}, label), element("dd", {}, values[place])),
  );
  const details = element("div", { hidden: true }, facts, element("dl", "figures small", ...tiles));
  const [isNew, isNewTrouble] = [changes(), changes()];
  /** @type {Subscription | undefined} */
  let shown;
  let controlled = true;

  /** A token may lack the role for it, which the backlog's card says. */
  const peek = () => call("ExpirationService/PeekExpirations", { ...address, pageSize: 25 }, signal).catch(() => null);

  async function load() {
    if (!controlled) return;
    try {
      const { subscription } = await call("AdminService/GetSubscription", address, signal);
      const page = subscription.pushEndpoint && (await peek());
      FIGURES.forEach(({ read, isAlarming }, place) => {
        write(values[place], read(subscription));
        values[place].classList.toggle("warning", !!isAlarming?.(subscription));
      });
      const rows = terms((shown = subscription));
      if (page) rows.splice(1, 0, webhookStatus(page.expirations));
      if (isNew(JSON.stringify(rows))) {
        fill(facts, ...rows.flatMap(([label, text, className]) => fact(label, element("span", className, text))));
      }
      if (isNewTrouble("")) fill(trouble);
      backlog.element.hidden = false;
    } catch (error) {
      const { isOutOfReach, isPassing, code, message } = Failure.from(error);
      if (shown && isPassing) return;
      [shown, controlled, backlog.element.hidden] = [undefined, !isOutOfReach, code === "NOT_FOUND"];
      if (isNewTrouble(message)) fill(trouble, controlled && obstacle(error, load));
    }
    details.hidden = actions.hidden = !shown;
  }

  const reload = () => Promise.all([load(), backlog.load()]);
  const backlog = backlogCard(opened, address, { latest: () => shown, changed: reload }, signal);
  const remove = async () => (await deleteSubscription(address)) && !signal.aborted && (location.hash = list);
  const actions = element(
    "div",
    { className: "inline for-admins", hidden: true },
    button("Edit", () => shown && editSubscription(address, shown).then(reload)),
    button("Seek", () => seekSubscription(address).then(reload)),
    button("Delete", remove, "plain warning"),
  );
  const trail = [element("a", { href: list }, "All subscriptions"), element("span", "muted", "/")];
  const head = element("header", "bar", ...trail, element("h2", "grow", name), actions);
  repeat(2000, signal, load);
  return element("div", "stack", element("section", "card", head, trouble, details), backlog.element);
}

// A container's subscriptions and their backlogs.

import { Failure, call } from "./api.js";
import { repeat } from "./clock.js";
import { button, cardHead, changes, containerLink, element, empty, fill, icon, table, write } from "./dom.js";
import { obstacle } from "./errors.js";
import { opener } from "./fields.js";
import * as format from "./format.js";
import { createSubscription } from "./subscription-dialogs.js";
import { FIGURES, subscriptionView } from "./subscription.js";

const COLUMNS = [["Name", "wide"], ...FIGURES.map(({ label, className }) => [label, className])];

/** @param {Opened} opened @param {AbortSignal} signal @param {string} chosen The name of one, or empty for all. */
export function subscriptionsView(opened, signal, chosen) {
  if (chosen) return subscriptionView(opened, chosen, signal);
  const [container, content] = [opened.name, element("div")];
  const link = (/** @type {string} */ name) => containerLink(container, "subscriptions", name);
  /** @type {ReturnType<typeof row>[]} */
  let rows = [];
  const isNew = changes();

  async function load() {
    try {
      const { subscriptions } = await call("AdminService/ListSubscriptions", { container }, signal);
      const names = subscriptions.map(({ name }) => name);
      if (isNew(names.join("/"))) {
        rows = names.map((name) => row(name, link(name)));
        const why =
          "A subscription queues expirations for a pool of workers or a webhook, and keeps each until it is acknowledged.";
        const list = table("Subscriptions", COLUMNS, element("tbody", {}, ...rows.map((each) => each.element)));
        fill(content, names.length > 0 ? list : empty("inbox", "No subscriptions", why));
      }
      subscriptions.forEach((subscription, place) => rows[place].show(subscription));
    } catch (error) {
      const { isOutOfReach, message } = Failure.from(error);
      creator.hidden = isOutOfReach;
      if (isNew(message)) fill(content, obstacle(error, load), isOutOfReach && opener("Subscription", link));
    }
  }

  const creator = button(
    [icon("plus"), "New subscription"],
    () => createSubscription(container).then(load),
    "primary for-admins",
  );
  repeat(2000, signal, () => creator.hidden || load());
  return element("section", "card", cardHead("Subscriptions", element("span", "grow"), creator), content);
}

/** @param {string} name @param {string} href */
function row(name, href) {
  const [cells, terms] = [FIGURES.map(({ className }) => element("td", className)), element("small", "clip")];
  const title = element("td", {}, element("a", { className: "cover", href }, name), terms);

  /** @param {Subscription} subscription */
  function show(subscription) {
    const { pushEndpoint, filter, maxAttempts } = subscription;
    const parts = [pushEndpoint ? "Webhook" : "Pull", maxAttempts && format.count(maxAttempts, "attempt"), filter];
    write(terms, parts.filter(Boolean).join(" · "));
    FIGURES.forEach(({ read, isAlarming }, place) => {
      write(cells[place], read(subscription));
      cells[place].classList.toggle("warning", !!isAlarming?.(subscription));
    });
  }
  return { element: element("tr", "linked", title, ...cells), show };
}

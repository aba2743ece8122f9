// What a subscription holds: its backlog, or its dead letters. Looking leases nothing.

import { Failure, call } from "./api.js";
import { now, repeat } from "./clock.js";
import { about, ask, askToLose, toast } from "./dialog.js";
import { Pager, button, changes, element, empty, fill, table, write } from "./dom.js";
import { attempt, obstacle } from "./errors.js";
import { EVENT_COLUMNS, eventCells } from "./event.js";
import * as format from "./format.js";

const PAGE_SIZE = 25;
const HELD_COLUMNS = [...EVENT_COLUMNS, ["Attempts", "attempts optional"]];
const BACKLOG_COLUMNS = [...HELD_COLUMNS, ["State", "wide"]];
const DEAD_COLUMNS = [...HELD_COLUMNS, ["Reason", "wide"], ["Actions", "figure choice-of-two"]];

/** @param {Held} held */
const keyOf = ({ expiration }) => `${expiration.shard}/${expiration.sequence}`;

/** A line, and a remark under it. @param {Held} held */
function stateOf({ attemptCount, reason, returnTime, deadLetterTime }) {
  if (deadLetterTime) return [reason || "No reason was given", `Since ${format.instant(deadLetterTime)}`];
  if (!returnTime || Date.parse(returnTime) <= now())
    return [attemptCount ? "Waiting to be retried" : "Waiting", reason];
  return [`Leased or backing off until ${format.instant(returnTime)}`, reason];
}

/**
 * @param {Opened} opened @param {SubscriptionAddress} address
 * @param {{latest: () => Subscription | undefined, changed: () => Promise<unknown>}} owner @param {AbortSignal} signal
 */
export function backlogCard(opened, address, owner, signal) {
  const [content, errors, body] = [element("div", "events"), element("div", "padded"), element("tbody")];
  const pager = new Pager(load);
  /** @type {Map<string, ReturnType<typeof row>>} */
  let rows = new Map();
  let [deadLetters, reads] = [false, 0];
  const isNew = changes();

  async function load() {
    const read = ++reads;
    try {
      const request = { ...address, deadLetters, pageSize: PAGE_SIZE, pageToken: pager.token };
      const { expirations, nextPageToken } = await call("ExpirationService/PeekExpirations", request, signal);
      if (read !== reads) return;
      pager.show(nextPageToken, format.count(expirations.length, deadLetters ? "dead letter" : "expiration"));
      show(expirations, nextPageToken);
    } catch (error) {
      const { isPassing, message } = Failure.from(error);
      if (read !== reads || (isPassing && rows.size > 0) || !isNew(message)) return;
      fill(
        content,
        obstacle(error, () => choose(deadLetters)),
      );
    }
  }

  /** A row that stays is not made anew, which would close it and drop a click. @param {Held[]} page @param {string} next */
  function show(page, next) {
    const before = rows;
    rows = new Map(page.map((held) => [keyOf(held), (before.get(keyOf(held)) ?? row(held)).show(held)]));
    for (const [key, { element }] of before) if (!rows.has(key)) element.remove();
    [...rows.values()].forEach(({ element }, place) => {
      if (body.children[place] !== element) body.insertBefore(element, body.children[place] ?? null);
    });
    const isSharded = (opened.stats?.container.shardCount ?? 1) > 1 || page.some(({ expiration }) => expiration.shard);
    content.classList.toggle("sharded", isSharded);
    if (!isNew(JSON.stringify([deadLetters, page.length > 0 || [next, pager.token]]))) return;
    const list = () =>
      deadLetters ? table("Dead letters", DEAD_COLUMNS, body) : table("Backlog", BACKLOG_COLUMNS, body);
    fill(content, page.length > 0 ? list() : nothing(next));
  }

  /** @param {string} next */
  function nothing(next) {
    if (next) return empty("search", "Nothing so far", "There is more to read. Choose Next to go on.");
    if (pager.token) return empty("inbox", "No more", "Nothing follows the previous page.");
    return deadLetters
      ? empty("inbox", "No dead letters", "An expiration comes here after its last attempt, or when a worker gives up.")
      : empty("inbox", "Caught up", "No expiration is waiting to be acknowledged.");
  }

  /** @param {Held} held */
  function row({ expiration }) {
    const [attempts, state, remark] = [element("td", "optional"), element("span"), element("small")];
    const { item, shard, sequence } = expiration;
    const chosen = { shard, sequences: [sequence] };
    const actions = [
      Object.assign(
        button("Redrive", () => act(() => redrive(chosen), expiration), "plain"),
        { ariaLabel: `Redrive ${item.id}` },
      ),
      Object.assign(
        button("Drop", () => dropOne(item.id, chosen), "plain warning"),
        { ariaLabel: `Drop ${item.id}` },
      ),
    ];
    const cells = [...eventCells(expiration), attempts, element("td", {}, state, remark)];
    const made = {
      element: element(
        "tr",
        {},
        ...cells,
        deadLetters && element("td", "figure action", element("div", "for-admins", ...actions)),
      ),
      /** @param {Held} held */
      show(held) {
        const [line, more] = stateOf(held);
        write(attempts, format.number(held.attemptCount));
        write(state, line);
        write(remark, more);
        return made;
      },
    };
    return made;
  }

  /** @param {() => Promise<unknown>} work @param {unknown} [key] */
  const act = (work, key = work) => attempt(card, errors, work, { key });

  /** @param {{shard?: number, sequences?: string[], drop?: boolean, force?: boolean}} [choice] All by default. */
  async function redrive(choice = {}) {
    const { count } = await call("AdminService/RedriveDeadLetters", { ...address, ...choice });
    toast(`${format.count(count, "dead letter")} ${choice.drop ? "dropped" : "put back in the backlog"}`);
    owner.changed();
  }

  /** @param {string} id @param {object} chosen */
  function dropOne(id, chosen) {
    const body = [about(id, `will never be delivered to ${address.subscription}, and counts as dropped.`)];
    const work = () => redrive({ ...chosen, drop: true });
    return ask({ title: "Drop this dead letter?", body, action: "Drop", danger: true, work });
  }

  const dropAll = () =>
    askToLose(
      async () => Number((await call("AdminService/GetSubscription", address)).subscription.deadLetterCount),
      () => redrive({ drop: true, force: true }),
      (count) => ({
        action: `Drop ${format.count(count, "dead letter")}`,
        body: about(address.subscription, "will lose all of its dead letters for good. They count as dropped."),
      }),
    );

  /** @param {boolean} dead */
  function choose(dead) {
    [deadLetters, pager.tokens, rows] = [dead, [""], new Map()];
    switches.forEach((each, place) => (each.ariaPressed = String(dead === (place === 1))));
    isNew(undefined);
    pager.show("", "");
    [body, content, errors].forEach((part) => fill(part));
    load();
  }

  const switches = [button("Backlog", () => choose(false)), button("Dead letters", () => choose(true))];
  const forAll = element(
    "div",
    "inline for-admins",
    button("Redrive all", () => act(redrive)),
    button("Drop all", () => act(dropAll), "plain warning"),
  );
  const head = element("header", "bar", element("div", "switches", ...switches), element("span", "grow"), forAll);
  /** @type {HTMLElement} */
  const card = element("section", "card list", head, errors, content, pager.element);
  choose(false);
  repeat(250, signal, () => (forAll.hidden = !deadLetters || !Number(owner.latest()?.deadLetterCount)));
  repeat(3000, signal, load);
  return { element: card, load };
}

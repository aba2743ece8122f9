// Follows a container's expirations or its changes, and keeps the latest few.
//
// A browser has six connections to a host for all of its tabs, so the feed holds one only while it
// can be seen. Its cursor makes that, like a lost connection, cost no entry.

import { Failure, watch } from "./api.js";
import { sleep } from "./clock.js";
import { shorten } from "./event.js";

export const KEPT_ENTRIES = 200;
/** A log no longer than this is shown from its start. */
const SHORT_LOG = 2000;

/** @template {FeedEntry} Entry */
export class Feed {
  /** Oldest first. @type {Entry[]} */
  entries = [];
  received = 0;
  /** Whether any came from a shard other than the first. */
  isSharded = false;
  /** How many were trimmed from the log before they could be read, or NaN if the server did not say. */
  missed = 0;
  /** @type {"Connecting" | "Live" | "Reconnecting" | "Stopped"} */
  state = "Connecting";
  /** Why it cannot read on. @type {Failure | undefined} */
  failure;
  /** @type {{cursor?: string, fromOldest?: boolean}} */
  #position = {};
  #watch;

  /** @param {string} method @param {string} container */
  constructor(method, container) {
    /** @param {object} position @param {AbortSignal} signal @returns {ReturnType<typeof watch<Entry>>} */
    this.#watch = (position, signal) => watch(method, { container, ...position }, signal);
  }

  /**
   * Notes where to start, so that nothing is missed between opening a container and opening its feed.
   * @param {Stats | undefined} stats @param {AbortSignal} signal
   */
  async mark(stats, signal) {
    if (stats && Number(stats.retainedExpirationCount) <= SHORT_LOG) return this.rewind(true);
    try {
      for await (const { cursor } of this.#watch({}, signal)) {
        this.#position = { cursor };
        break;
      }
    } catch {
      // Following meets the same refusal, and shows it.
    }
  }

  /** @param {boolean} fromOldest Otherwise from now. */
  rewind(fromOldest) {
    [this.#position, this.entries, this.received, this.missed] = [{ fromOldest }, [], 0, 0];
    this.isSharded = false;
  }

  /** Runs until `signal` is aborted, or the server refuses for good. @param {AbortSignal} signal */
  async follow(signal) {
    [this.state, this.failure] = ["Connecting", undefined];
    for (let pause = 250; !signal.aborted; pause = Math.min(2 * pause, 4000)) {
      try {
        for await (const { expirations, changes, cursor } of this.#watch(this.#position, signal)) {
          [this.#position, this.state, this.failure, pause] = [{ cursor }, "Live", undefined, 250];
          this.#keep(expirations ?? changes ?? []);
        }
      } catch (error) {
        if (signal.aborted) return;
        const failure = Failure.from(error);
        if (failure.code === "OUT_OF_RANGE") {
          this.missed += Number(failure.metadata.missed_count);
          this.#position = { fromOldest: true };
        } else if (failure.code === "NOT_FOUND" || (failure.code === "INVALID_ARGUMENT" && this.#position.cursor)) {
          // The container is gone. One that takes its name has a log of its own.
          this.rewind(true);
          if (failure.code === "NOT_FOUND") this.failure ??= failure;
        } else if (!failure.isPassing) {
          [this.state, this.failure] = ["Stopped", failure];
          return;
        }
        this.state = "Reconnecting";
      }
      await sleep(pause, signal);
    }
  }

  /** @param {Entry[]} entries */
  #keep(entries) {
    this.received += entries.length;
    this.isSharded ||= entries.some(({ shard }) => shard > 0);
    // Shards are read one after another, so the last to arrive need not be the latest.
    const all = this.entries.concat(entries);
    this.entries = all
      .sort((one, other) => Date.parse(one.recordTime) - Date.parse(other.recordTime))
      .slice(-KEPT_ENTRIES);
    this.entries.forEach(shorten);
  }
}

// Reminds each customer whose seat hold lapsed. Any number of workers can share the subscription.
//
// The server remembers what has been acknowledged, so a worker keeps no state and may be killed at
// any time: what it held is delivered again when the lease ends.

import { setTimeout as sleep } from "node:timers/promises";

import { callRepeatable, connect, describe } from "./client.js";
import { abandonSeat } from "./demo.js";
import type { Expiration, ModifyLeasesResponse, PullExpirationsResponse } from "./generated/lapsedb/v1/expiration_service.js";
import { ExpirationServiceClient } from "./generated/lapsedb/v1/expiration_service.js";

const queue = { container: "seats", subscription: process.env.SUBSCRIPTION ?? "reminders" };
const leaseSeconds = BigInt(process.env.LEASE_SECONDS ?? 30);
/** How long a reminder pretends to take. */
const workSeconds = Number(process.env.WORK_SECONDS ?? 0);
const seconds = (count: bigint) => ({ seconds: count, nanos: 0 });

/** An expiration can arrive twice. A real sender passes on its shard and sequence as an idempotency key. */
async function remind({ shard, sequence, item }: Expiration): Promise<void> {
  const hold = JSON.parse(item?.json ?? "") as { id: string; customer?: unknown };
  if (typeof hold.customer !== "string") throw new Error("the hold names no customer");
  await sleep(workSeconds * 1_000);
  console.log(`${shard}/${sequence}: remind ${JSON.stringify(hold.customer)} of ${JSON.stringify(hold.id)}`);
}

/** Extends the leases until `signal` is aborted, so that slow work is not given to a second worker. */
async function keepLeases(client: ExpirationServiceClient, ackIds: string[], signal: AbortSignal): Promise<void> {
  const request = { ...queue, ackIds, lease: seconds(leaseSeconds), reason: "", deadLetter: false };
  try {
    for (;;) {
      await sleep((Number(leaseSeconds) * 1_000) / 3, undefined, { signal });
      const reply = await callRepeatable<ModifyLeasesResponse>((...call) => client.modifyLeases(request, ...call), signal);
      if (reply.staleAckIds.length > 0) console.error(`lost ${reply.staleAckIds.length} leases: that work may be done twice`);
    }
  } catch (error) {
    if (!signal.aborted) console.error(`the leases were not extended: ${describe(error)}`);
  }
}

async function work(): Promise<never> {
  if (process.argv.includes("demo")) await abandonSeat(queue);
  const client = connect(ExpirationServiceClient);
  const pull = { ...queue, maxCount: 10, lease: seconds(leaseSeconds), wait: seconds(20n) };
  for (;;) {
    const { deliveries } = await callRepeatable<PullExpirationsResponse>((...call) => client.pullExpirations(pull, ...call));
    if (deliveries.length === 0) continue;
    console.error(`pulled ${deliveries.length}`);
    const working = new AbortController();
    const keeper = keepLeases(client, deliveries.map(({ ackId }) => ackId), working.signal);

    const done: string[] = [];
    const failed: { ackIds: string[]; reason: string }[] = [];
    for (const { expiration, ackId, attempt } of deliveries) {
      try {
        if (!expiration) throw new Error("the delivery is empty");
        await remind(expiration);
        done.push(ackId);
      } catch (error) {
        console.error(`attempt ${attempt} failed: ${describe(error)}`);
        failed.push({ ackIds: [ackId], reason: describe(error).slice(0, 300) });
      }
    }
    // An extension that came after a hand-back would put off the next attempt.
    working.abort();
    await keeper;

    // Only after the work, so that a crash repeats a reminder and never loses one.
    if (done.length > 0) {
      await callRepeatable((...call) => client.acknowledgeExpirations({ ...queue, ackIds: done }, ...call));
      console.error(`acknowledged ${done.length}`);
    }
    // A lease of zero hands them back, and the server spaces out the later attempts. A peek shows the reason.
    for (const failure of failed) {
      const request = { ...queue, ...failure, lease: seconds(0n), deadLetter: false };
      await callRepeatable((...call) => client.modifyLeases(request, ...call));
    }
  }
}

work().catch((error: unknown) => {
  console.error(describe(error));
  process.exitCode = 1;
});

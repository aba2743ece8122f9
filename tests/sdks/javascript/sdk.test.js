// Azure's JavaScript SDK against a server on a test clock. `.ci/sdks` starts that.

import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { after, test } from "node:test";

import {
  ChangeFeedMode,
  ChangeFeedPolicy,
  ChangeFeedRetentionTimeSpan,
  ChangeFeedStartFrom,
  CosmosClient,
} from "@azure/cosmos";

const client = new CosmosClient({ endpoint: process.env.COSMOS_ENDPOINT, key: process.env.COSMOS_KEY });
const { database } = await client.databases.createIfNotExists({ id: `javascript ${randomUUID()}` });
after(async () => {
  await database.delete();
  client.dispose();
});

async function advance(seconds) {
  const reply = await fetch(`${process.env.CONSOLE}/api/lapsedb.v1.TestClockService/AdvanceTime`, {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify({ duration: `${seconds}s` }),
  });
  assert.ok(reply.ok);
}

async function create(members) {
  return (await database.containers.createIfNotExists({ id: randomUUID(), partitionKey: "/user", ...members }))
    .container;
}

async function ids(container) {
  return (await container.items.readAll().fetchAll()).resources.map((item) => item.id).sort();
}

test("a container's default", async () => {
  const carts = await create({ defaultTtl: 60 });
  const { resource: definition } = await carts.read();
  assert.equal(definition.defaultTtl, 60);
  await carts.items.create({ id: "first", user: "ada" });
  await advance(30);
  await carts.replace({ ...definition, defaultTtl: 20 });
  assert.deepEqual(await ids(carts), []);

  await carts.replace({ ...definition, defaultTtl: -1 });
  await carts.items.create({ id: "lasting", user: "ada" });
  await carts.items.create({ id: "brief", user: "ada", ttl: 5 });
  await advance(100);
  assert.deepEqual(await ids(carts), ["lasting"]);

  assert.equal((await carts.replace({ ...definition, defaultTtl: null })).resource.defaultTtl, undefined);
  await carts.items.create({ id: "spared", user: "ada", ttl: 5 });
  await advance(100);
  assert.deepEqual(await ids(carts), ["lasting", "spared"]);
});

test("an item's ttl", async () => {
  const carts = await create({ defaultTtl: 60 });
  for (const [id, ttl] of Object.entries({ renewed: 10, shortened: 100, inheriting: 10, never: -1 })) {
    await carts.items.create({ id, user: "ada", ttl });
  }
  await advance(9);
  for (const [id, change] of Object.entries({ renewed: {}, shortened: { ttl: 1 } })) {
    const { resource, item } = await carts.item(id, "ada").read();
    await item.replace({ ...resource, ...change }, { accessCondition: { type: "IfMatch", condition: resource._etag } });
  }
  await carts.item("inheriting", "ada").patch([{ op: "remove", path: "/ttl" }]);
  await advance(9);
  assert.deepEqual(await ids(carts), ["inheriting", "never", "renewed"]);
  await advance(51);
  assert.deepEqual(await ids(carts), ["never"]);
  assert.equal((await carts.item("renewed", "ada").read()).statusCode, 404);
  await assert.rejects(carts.items.create({ id: "bad", user: "ada", ttl: 0 }), { code: 400 });
});

test("queries, batches and bulk", async () => {
  const orders = await create({});
  const creates = (user) =>
    [0, 1, 2].map((n) => ({ operationType: "Create", partitionKey: user, resourceBody: { id: `${n}`, user, n } }));
  const batch = await orders.items.batch(creates("ada"), "ada");
  assert.deepEqual(
    batch.result.map((result) => result.statusCode),
    [201, 201, 201],
  );
  const bulk = await orders.items.executeBulkOperations([...creates("bob"), creates("ada")[0]]);
  assert.deepEqual(
    bulk.map(({ response, error }) => response?.statusCode ?? error.code),
    [201, 201, 201, 409],
  );

  const query = "SELECT VALUE c.n FROM c WHERE c.n >= @least ORDER BY c.n DESC";
  const pages = orders.items.query({ query, parameters: [{ name: "@least", value: 1 }] }, { maxItemCount: 3 });
  assert.deepEqual([(await pages.fetchNext()).resources, (await pages.fetchNext()).resources], [[2, 2, 1], [1]]);
  const count = await orders.items.query("SELECT VALUE COUNT(1) FROM c", { partitionKey: "ada" }).fetchAll();
  assert.deepEqual(count.resources, [3]);
});

test("the change feed", { timeout: 60_000 }, async () => {
  const changeFeedPolicy = new ChangeFeedPolicy(ChangeFeedRetentionTimeSpan.fromMinutes(10));
  const carts = await create({ defaultTtl: 5, changeFeedPolicy });
  const changeFeedMode = ChangeFeedMode.AllVersionsAndDeletes;
  const all = carts.items.getChangeFeedIterator({ changeFeedMode, changeFeedStartFrom: ChangeFeedStartFrom.Now() });
  assert.equal((await all.readNext()).statusCode, 304);
  for (const total of [1, 2]) await carts.items.upsert({ id: "a", user: "ada", total });
  const latest = await carts.items
    .getChangeFeedIterator({ changeFeedStartFrom: ChangeFeedStartFrom.Beginning("ada") })
    .readNext();
  assert.deepEqual(
    latest.result.map((item) => item.total),
    [2],
  );

  await advance(5);
  const changes = [];
  while (changes.length < 3) changes.push(...(await all.readNext()).result);
  assert.deepEqual(
    changes.map((change) => change.metadata.operationType),
    ["create", "replace", "delete"],
  );
  assert.deepEqual([changes[2].metadata.timeToLiveExpired, changes[2].previous.total], [true, 2]);
});

// Indexes, and the plans of queries.

import assert from "node:assert/strict";
import { test } from "node:test";

import { INDEXES, ITEMS, dialog, items } from "./page.js";
import { becomes, follow, press, sees, serve, serveStored, visit } from "./support.js";

const list = (page) => page.getByRole("table", { name: "Indexes" });
const plan = (page) => () => page.locator(".plan code").allTextContents();
const stored = async (server) => (await server.call("AdminService/ListIndexes", { container: "c" })).indexes;

async function create(page, name, paths, unique = false) {
  await press(page, "New index");
  await dialog(page).getByLabel("Name").fill(name);
  await dialog(page).getByLabel("Paths").fill(paths);
  await dialog(page).getByRole("checkbox").setChecked(unique);
  await press(dialog(page), "Create");
}

async function explain(page, sql) {
  await page.getByLabel("Query", { exact: true }).fill(sql);
  await press(page, "Explain");
}

test("an index is created and deleted, and a query's plan follows", async (context) => {
  const server = await serveStored(context);
  await server.create();
  await server.write({ id: "a", status: "paid", total: 3 });
  const page = await visit(context, server.address, INDEXES);
  await sees(page, "No indexes");
  await explain(page, "SELECT * FROM c WHERE c.status = 'paid' ORDER BY c.total");
  await becomes(plan(page), ["scan of the container"]);

  await create(page, "<b>état", "status");
  await sees(dialog(page), "INVALID_INDEX");
  await dialog(page).getByLabel("Paths").fill(" /status \n\n/total\n");
  await press(dialog(page), "Create");
  await sees(list(page), "Ready");
  await becomes(plan(page), ['index "<b>état": 1 range, in order']);
  const [{ paths, unique }] = await stored(server);
  assert.deepEqual([paths, unique], [["/status", "/total"], false]);

  await press(page, "Delete <b>état");
  await press(dialog(page), "Cancel");
  assert.equal((await stored(server)).length, 1);
  await press(page, "Delete <b>état");
  await press(dialog(page), "Delete");
  await sees(page, "No indexes");
  await becomes(plan(page), ["scan of the container"]);
});

test("an index shows that it is building, and then why it failed", async (context) => {
  const server = await serve(context);
  await server.create({ partitionKeyPath: "/shop" });
  for (const id of ["one", "other"]) await server.write({ id, shop: 1, email: "same" });
  const page = await visit(context, server.address, INDEXES);
  await create(page, "emails", "/email", true);
  await sees(list(page), "Failed");
  assert.match(await list(page).textContent(), /Unique in each partition.*"(one|other)".*enforces nothing/);

  // A build of a few items ends before the page could see it.
  const [index] = await stored(server);
  const building = { indexes: [{ ...index, state: "INDEX_STATE_BUILDING", failure: "" }] };
  await page.route("**/ListIndexes", (route) => route.fulfill({ json: building }));
  await sees(list(page), "Building");
});

test("the query of the items is explained without being run, and its plan goes when it is edited", async (context) => {
  const server = await serve(context);
  await server.create();
  await server.write({ id: "a" });
  const page = await visit(context, server.address, ITEMS);
  await sees(items(page), "a");
  await explain(page, "SELECT * FROM c WHERE c.id = 'a'");
  await becomes(plan(page), ["lookup of 1 key"]);
  assert.equal(await items(page).count(), 1);

  await page.getByLabel("Query", { exact: true }).fill("SELECT * FROM");
  await becomes(plan(page), []);
  await press(page, "Explain");
  await sees(page, "QUERY_SYNTAX");
  await explain(page, "SELECT * FROM c WHERE c.total > 1");
  await follow(page, "An index may narrow it");
  await sees(page, "No indexes");
});

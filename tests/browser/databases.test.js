// Databases, and the full names of containers.

import assert from "node:assert/strict";
import { test } from "node:test";

import { dialog, items, save } from "./page.js";
import { becomes, follow, press, sees, serve, serveStored, visit } from "./support.js";

const overview = (page) => page.getByRole("table", { name: "Containers" });
/** The names of databases and containers, from top to bottom. */
const lines = (page) => () => overview(page).locator("strong, a").allTextContents();
const sidebar = (page) => () => page.locator(".links > *").allTextContents();
const title = (page) => () => page.getByRole("heading", { level: 1 }).allTextContents();
const stored = async (server) =>
  (await server.call("AdminService/ListDatabases", {})).databases.map(({ name }) => name);

test("containers are grouped by database, also across pages", async (context) => {
  const server = await serve(context);
  const many = Array.from({ length: 24 }, (_, number) => `c${String(number).padStart(2, "0")}`);
  for (const container of ["zebra", "apple", ...many.map((name) => `shop/${name}`)]) await server.create({ container });
  await server.call("AdminService/CreateDatabase", { database: "void" });
  const page = await visit(context, server.address);
  await becomes(lines(page), ["default", "apple", "zebra", "shop", ...many.slice(0, 23)]);
  await becomes(sidebar(page), ["default", "apple", "zebra", "shop", ...many]);
  assert.equal(await page.getByRole("button", { name: "Delete the database default" }).count(), 0);
  await press(page, "Next");
  await becomes(lines(page), ["shop", "c23", "void"]);

  for (const database of ["shop", "void"]) await server.call("AdminService/DeleteDatabase", { database, force: true });
  await becomes(lines(page), ["apple", "zebra"]);
});

test("a database is created, and deleting one that has containers takes a second yes", async (context) => {
  const server = await serveStored(context);
  const page = await visit(context, server.address);
  await press(page, "New database");
  await dialog(page).getByLabel("Name").fill("a/b");
  await press(dialog(page), "Create");
  await sees(dialog(page), "INVALID_NAME");
  await dialog(page).getByLabel("Name").fill("shop");
  await press(dialog(page), "Create");
  await sees(overview(page), "No containers");

  await press(page, "Create a container in shop");
  await dialog(page).getByLabel("Name").fill("carts");
  await press(dialog(page), "Create");
  await becomes(title(page), ["shop/carts"]);
  await follow(page, "Overview");
  await press(page, "Delete the database shop");
  await press(dialog(page), "Delete");
  await sees(dialog(page), "still has containers");
  await press(dialog(page), "Cancel");
  assert.deepEqual(await stored(server), ["default", "shop"]);

  await press(page, "Delete the database shop");
  await press(dialog(page), "Delete");
  await press(dialog(page), "Delete anyway");
  await sees(page, "No containers yet");
  await becomes(sidebar(page), []);
  assert.deepEqual(await stored(server), ["default"]);
});

test("any full name survives links, a reload and the finder", async (context) => {
  const server = await serve(context);
  const page = await visit(context, server.address);
  for (const [database, name] of [
    ["my shop", "items"],
    ["données 🛒", "購入 100% <b>&amp;"],
    ["%2F", ".."],
    ["__proto__", "שלום+'\""],
  ]) {
    const container = `${database}/${name}`;
    await press(page, "Create a container");
    await dialog(page).getByLabel("Name").fill(name);
    await dialog(page).getByLabel("Database").fill(database);
    await press(dialog(page), "Create");
    await press(page, "Write an item");
    await save(page, '{"id":"a"}');
    await sees(page, "Saved for");
    await server.call("ItemService/GetItem", { container, id: "a" });
    await server.call("AdminService/CreateSubscription", { container, subscription: name });
    await follow(page, "Subscriptions");
    await page.getByRole("main").getByRole("link", { name, exact: true }).click();
    await page.reload();
    await sees(page, "No expiration is waiting");
    await becomes(title(page), [container]);

    await follow(page, "Overview");
    // The new view takes the focus when it appears, which must be before the typing.
    await becomes(title(page), ["Containers"]);
    await page.getByLabel("Open a container by name").fill(container);
    await page.keyboard.press("Enter");
    await sees(items(page), "a");
    await becomes(title(page), [container]);
    await follow(page, "Overview");
  }
});

test("a container of the default database is shown by its bare name, however it is reached", async (context) => {
  const server = await serve(context);
  await server.create();
  const page = await visit(context, server.address, "#/containers/default%2Fc/settings");
  await becomes(title(page), ["c"]);
  await becomes(sidebar(page), ["c"]);
  await press(page, "Delete container");
  await press(dialog(page), "Delete");
  await sees(page, "No containers yet");
});

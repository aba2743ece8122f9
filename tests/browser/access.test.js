// Tokens, roles and planes.

import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";

import { ITEMS, editor, fed, open, signIn, text, timers } from "./page.js";
import { becomes, follow, loseControlPlane, press, scratch, sees, serve, serveStored, visit } from "./support.js";

/** A line of a tokens file, for the token that is its own name. */
const entry = (name, roles = [name]) =>
  JSON.stringify({ name, sha256: createHash("sha256").update(name).digest("hex"), roles });

test("a token is asked for, kept in the tab alone, and held to its roles", async (context) => {
  const tokens = join(scratch(), "tokens");
  writeFileSync(tokens, ["admin", "read", "write"].map((role) => entry(role)).join("\n"));
  const server = await serve(context, ["--tokens", tokens]);
  await server.call("AdminService/CreateContainer", { container: "c", defaultTimeToLive: 60 }, "admin");
  await server.call("ItemService/CreateItem", { container: "c", json: '{"id":"a"}' }, "write");
  await server.call("TestClockService/AdvanceTime", { duration: "20s" }, "admin");
  const page = await visit(context, server.address);

  await signIn(page, "guess");
  await sees(page, "TOKEN_INVALID");
  await signIn(page, "read");
  await sees(page, "lacks the role admin");
  await page.getByLabel("Container name").fill("c");
  await press(page, "Open");
  await becomes(timers(page), ["40s"]);
  await open(page, "a");
  await press(page, "Touch");
  await sees(editor(page), "lacks the role write");
  await follow(page, "Expirations");
  await sees(page, "lacks the role subscribe");
  assert.deepEqual(await page.evaluate("[document.cookie, localStorage.length, Object.values(sessionStorage)]"), [
    "",
    0,
    ["read"],
  ]);

  await press(page, "Sign out");
  await signIn(page, "admin");
  await sees(page, "TTL: 1 minute");
  writeFileSync(tokens, entry("read"));
  await sees(page, "TOKEN_INVALID");
});

test("without the control plane, the console says so and opens a container by name", async (context) => {
  const server = await serve(context);
  await server.create({ defaultTimeToLive: 60 });
  await server.write({ id: "a" });
  const page = await visit(context, server.address);
  await loseControlPlane(page);
  await sees(page, "The control plane is not served here");
  await page.getByLabel("Container name").fill("c");
  await press(page, "Open");
  await becomes(timers(page), ["1m 00s"]);
  await server.advance(60);
  await becomes(timers(page), ["Expired"]);
  await follow(page, "Expirations");
  await becomes(fed(page), ["a"]);
});

test("the next token sees nothing of the last one's, and unsaved text returns only to one that may read", async (context) => {
  const tokens = join(scratch(), "tokens");
  const allow = (...entries) => writeFileSync(tokens, entries.join("\n"));
  const others = [entry("second", ["admin", "read"]), entry("subscribe")];
  allow(entry("first", ["admin", "read", "write"]), ...others);
  const server = await serveStored(context, ["--tokens", tokens]);
  await server.call("AdminService/CreateContainer", { container: "c" }, "first");
  await server.call("AdminService/CreateContainer", { container: "classified" }, "first");
  await server.call("ItemService/CreateItem", { container: "c", json: '{"id":"secret"}' }, "first");
  const page = await visit(context, server.address, ITEMS);
  await signIn(page, "first");
  await open(page, "secret");
  await text(page).fill('{"id":"secret","draft":1}');

  allow(...others);
  await signIn(page, "second");
  await editor(page).waitFor();
  assert.equal(await text(page).inputValue(), '{"id":"secret","draft":1}');

  allow(entry("subscribe"));
  await signIn(page, "subscribe");
  await sees(page, "lacks the role read");
  assert.doesNotMatch(await page.locator("body").textContent(), /secret|classified/);
  assert.equal(await text(page).count(), 0);
});

test("a monitor sees every figure and setting, and is offered no change", async (context) => {
  const tokens = join(scratch(), "tokens");
  writeFileSync(tokens, [entry("all", ["admin", "write"]), entry("monitor")].join("\n"));
  const server = await serveStored(context, ["--tokens", tokens]);
  const call = (method, request) => server.call(method, { container: "shop/c", ...request }, "all");
  await call("AdminService/CreateContainer", { defaultTimeToLive: 600 });
  await call("AdminService/CreateSubscription", { subscription: "mail" });
  await call("AdminService/CreateIndex", { index: "totals", paths: ["/total"] });
  await call("ItemService/CreateItem", { json: '{"id":"secret"}' });
  const page = await visit(context, server.address);
  const offered = () => page.getByRole("main").getByRole("button").allTextContents();

  await signIn(page, "monitor");
  await sees(page, "10 minutes");
  assert.deepEqual(await offered(), []);
  assert.equal(await page.getByRole("button", { name: "Create a container" }).count(), 0);
  await follow(page.getByRole("main"), "c");
  await sees(page, "Current: 1 item");
  assert.deepEqual(await offered(), []);
  assert.ok(await page.getByRole("radio", { name: "On (no default)" }).isDisabled());
  await page.getByLabel("Forecast horizon").selectOption("Next 1 minute");
  await sees(page, "Current: 0 items");
  await follow(page, "Indexes");
  await sees(page, "/total");
  assert.deepEqual(await offered(), []);
  await follow(page, "Subscriptions");
  await sees(page, "Pull");
  assert.deepEqual(await offered(), []);
  await follow(page, "mail");
  await sees(page, "Workers pull");
  await sees(page, "lacks the role subscribe");
  assert.deepEqual(await offered(), ["Backlog", "Dead letters"]);
  await follow(page, "Items");
  await sees(page, "lacks the role read");
  assert.deepEqual(await offered(), []);

  await press(page, "Sign out");
  await signIn(page, "all");
  await follow(page, "Indexes");
  await press(page, "New index");
});

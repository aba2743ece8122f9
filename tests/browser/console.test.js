// The console as a user meets it.

import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after, test } from "node:test";

import { becomes, follow, launch, press, relay, sees, serve, visit } from "./support.js";

const browser = await launch();
const scratch = mkdtempSync(join(tmpdir(), "lapsedb-console-"));
after(() => browser.close().then(() => rmSync(scratch, { recursive: true, maxRetries: 5 })));

const ITEMS = "#/containers/c/items";
const dialog = (page) => page.getByRole("dialog");
const editor = (page) => page.getByRole("region", { name: "Item editor" });
const text = (page) => page.getByLabel("Item JSON");
const items = (page) => page.getByRole("table", { name: "Items" });
const timers = (page) => () => items(page).getByRole("timer").allTextContents();
const fed = (page) => () => page.getByRole("table", { name: "Expirations" }).locator("strong").allTextContents();

async function open(page, id) {
  await press(items(page), id);
  await editor(page).getByRole("heading", { name: id }).waitFor();
}

async function save(page, json) {
  await text(page).fill(json);
  await press(editor(page), "Save");
}

test("a container goes through the three TTL modes, and an item counts down into the feed", async (context) => {
  const server = await serve(context);
  const page = await visit(context, browser, server.address);
  const setting = async () =>
    (await server.call("AdminService/GetContainer", { container: "c" })).container.defaultTimeToLive;
  const choose = async (name) => {
    await follow(page, "Settings");
    await page.getByRole("radio", { name, exact: true }).check();
  };
  const reason = async (expected) => {
    await follow(page, "Items");
    await sees(items(page), expected);
  };

  await press(page, "Create your first container");
  await dialog(page).getByLabel("Name").fill("a/b");
  await press(dialog(page), "Create");
  await dialog(page).getByRole("alert").waitFor();
  await dialog(page).getByLabel("Name").fill("c");
  await page.keyboard.press("Enter");
  await press(page, "Write an item");
  await save(page, '{"id":"cart"}');
  await sees(items(page), "TTL is off");

  await choose("On (no default)");
  await sees(page, "No items would expire at once.");
  await press(page, "Save Time to Live");
  await sees(page, "TTL: On (no default)");
  await reason("Container default: none");

  await choose("On");
  await page.getByLabel("Default time to live", { exact: true }).fill("1.1");
  await sees(page, "Proposed: 1 item");
  await press(page, "Save Time to Live");
  await sees(page, "TTL: 66 minutes");
  assert.equal(await setting(), 3960);
  await reason("Container default: 66 minutes");

  await open(page, "cart");
  await save(page, '{"id":"cart","ttl":90}');
  await sees(items(page), "Own ttl: 90 seconds");
  await becomes(timers(page), ["1m 30s"]);
  await server.advance(85);
  await becomes(timers(page), ["5s"]);
  await press(page, "Touch");
  await becomes(timers(page), ["1m 30s"]);
  await server.advance(90);
  await becomes(timers(page), ["Expired"]);
  await follow(page, "Expirations");
  await becomes(fed(page), ["cart"]);

  await choose("Off");
  await press(page, "Save Time to Live");
  await sees(page, "TTL: Off");
  assert.equal(await setting(), undefined);
});

test("on the real clock, the countdown runs however wrong the browser's date is", async (context) => {
  const server = await serve(context, ["--data-dir", join(scratch, "data")]);
  await server.create({ defaultTimeToLive: 3000 });
  await server.write({ id: "a" });
  const page = await visit(context, browser, server.address);
  await page.clock.setFixedTime("2001-01-01");
  await follow(page.getByRole("table"), "c");
  await sees(items(page), /^4\dm \d\ds$/);
  await open(page, "a");
  await save(page, '{"id":"a","ttl":1}');
  await becomes(timers(page), ["Expired"]);
  await follow(page, "Expirations");
  await becomes(fed(page), ["a"]);
});

test("a change that expires items at once is counted, and asked about", async (context) => {
  const server = await serve(context);
  await server.create();
  for (const id of ["a", "b"]) await server.write({ id });
  await server.advance(7200);
  await server.write({ id: "young" });
  const live = async () => (await server.call("AdminService/GetContainerStats", { container: "c" })).liveItemCount;
  const page = await visit(context, browser, server.address, "#/containers/c/settings");

  await page.getByRole("radio", { name: "On", exact: true }).check();
  await sees(page, "2 items would expire at once.");
  await press(page, "Save Time to Live");
  await press(dialog(page), "Cancel");
  assert.equal(await live(), "3");
  await press(page, "Save Time to Live");
  await press(dialog(page), "Expire 2 items");
  await becomes(live, "1");

  await sees(page, "This is the present setting.");
  await press(page, "Delete container");
  await press(dialog(page), "Delete");
  await press(dialog(page), "Delete anyway");
  await sees(page, "No containers yet");
});

test("markup in names, ids, bodies and errors stays text", async (context) => {
  const markup = '<img src=x onerror="document.title=1"><b>&amp;%';
  const server = await serve(context);
  await server.create({ container: markup, defaultTimeToLive: 60 });
  await server.call("AdminService/CreateSubscription", { container: markup, subscription: markup });
  await server.write({ id: markup, [markup]: "</textarea><script>document.title=1</script>" }, markup);
  const page = await visit(context, browser, server.address);
  const inert = async () =>
    assert.equal(await page.locator("main :is(img, script, b:not(dd > b)), .links img").count(), 0);

  await follow(page.getByRole("table"), markup);
  await open(page, markup);
  assert.match(await text(page).inputValue(), /<\/textarea><script>/);
  await inert();
  await page.getByLabel("Query", { exact: true }).fill("SELECT * FROM c");
  await press(page, "Run");
  await page.locator("summary").click();
  await sees(page.locator("details pre"), "<script>");
  await inert();

  await server.advance(60);
  await follow(page, "Expirations");
  await becomes(fed(page), [markup]);
  await page.locator("summary").click();
  await sees(page.locator("details pre"), "<script>");
  await sees(page.getByRole("table", { name: "Subscriptions" }), markup);
  await inert();
  assert.equal(await page.title(), `${markup} · LapseDB`);

  await page.getByLabel("Open a container by name").fill("<img src=y>");
  await page.keyboard.press("Enter");
  await sees(page, 'There is no container "<img src=y>"');
  await inert();
});

test("the editor keeps every digit, under each type of partition key", async (context) => {
  const server = await serve(context);
  await server.create({ partitionKeyPath: "/to/key" });
  const keys = ["1", 1, 0.9999999999999999, false, null];
  const json = (index, more = "") =>
    `{"id":"i${index}","to":{"key":${JSON.stringify(keys[index])}},"n":9007199254740993,"x":1.0${more}`;
  for (const index of keys.keys()) await server.write(`${json(index)}}`);
  const page = await visit(context, browser, server.address, ITEMS);

  for (const [index, partitionKey] of keys.entries()) {
    await open(page, `i${index}`);
    await text(page).fill((await text(page).inputValue()).replace("1.0,", '1.0,"more":1e2,'));
    await press(page, "Format");
    await text(page).press("Control+s");
    await page.locator("[data-unsaved]").waitFor({ state: "detached" });
    const { item } = await server.call("ItemService/GetItem", { container: "c", id: `i${index}`, partitionKey });
    assert.ok(item.json.startsWith(json(index, ',"more":1e2,')), item.json);
    await press(editor(page), "Delete");
    await press(dialog(page), "Delete");
    await becomes(async () => (await timers(page)()).length, keys.length - index - 1);
  }
});

test("a refused save shows why, and keeps the text", async (context) => {
  const server = await serve(context);
  await server.create({ defaultTimeToLive: 60 });
  await server.write({ id: "a" });
  const page = await visit(context, browser, server.address, ITEMS);
  await open(page, "a");

  await save(page, '{"id":"a","ttl":0}');
  await sees(editor(page).getByRole("alert"), "INVALID_TTL");
  await server.write({ id: "a", by: "another" });
  await save(page, '{"id":"a","by":"me"}');
  await sees(editor(page).getByRole("alert"), "ETAG_MISMATCH");
  await follow(page, "Settings");
  await press(dialog(page), "Cancel");
  assert.equal(await text(page).inputValue(), '{"id":"a","by":"me"}');
  await press(page, "Load the latest");
  await press(dialog(page), "Discard");
  await sees(editor(page), '"another"');

  await server.advance(60);
  await save(page, '{"id":"a","by":"me"}');
  await press(page, "Save as a new item");
  await page.locator("[data-unsaved]").waitFor({ state: "detached" });
  assert.match((await server.call("ItemService/GetItem", { container: "c", id: "a" })).item.json, /"by":"me"/);
});

test("an item that another client renewed is not shown as expired", async (context) => {
  const server = await serve(context);
  await server.create({ defaultTimeToLive: 60 });
  for (const id of ["a", "b"]) await server.write({ id });
  const page = await visit(context, browser, server.address, ITEMS);
  await becomes(timers(page), ["1m 00s", "1m 00s"]);
  await server.advance(30);
  await server.write({ id: "b" });
  await server.advance(30);
  await becomes(timers(page), ["Expired", "30s"]);
});

test("items and queries come in pages", async (context) => {
  const server = await serve(context);
  await server.create();
  for (let n = 10; n < 40; n++) await server.write({ id: `i${n}`, n });
  const page = await visit(context, browser, server.address, ITEMS);
  await sees(page, "Page 1 · 25 items");
  await press(page, "Next");
  await sees(page, "Page 2 · 5 items");
  await press(page, "Previous");
  await sees(page, "Page 1 · 25 items");

  const query = page.getByLabel("Query", { exact: true });
  await query.fill("SELECT FROM");
  await query.press("Enter");
  await sees(page.getByRole("alert"), "line 1, column 8");
  await query.fill("SELECT * FROM c WHERE c.n = 33");
  await query.press("Enter");
  await page.locator("summary").click();
  await press(page, "Edit this item");
  await sees(editor(page), "i33");
  assert.match(await text(page).inputValue(), /"n": 33/);
});

test("the feed resumes after a lost connection with no gap or repeat, and stays bounded", async (context) => {
  const server = await serve(context);
  await server.create({ defaultTimeToLive: 1 });
  await server.call("AdminService/CreateSubscription", { container: "c", subscription: "mail" });
  const link = await relay(context, server.address);
  const page = await visit(context, browser, link.address, "#/containers/c/expirations");
  const expire = (id) => server.write({ id }).then(() => server.advance(1));

  await expire("before");
  await becomes(fed(page), ["before"]);
  link.cut();
  await sees(page, "Reconnecting");
  await expire("during");
  link.mend();
  await becomes(fed(page), ["during", "before"]);

  const operations = Array.from({ length: 500 }, (_, n) => ({ type: "OPERATION_TYPE_CREATE", json: `{"id":"${n}"}` }));
  await server.call("ItemService/BulkWrite", { container: "c", operations });
  await server.advance(1);
  await sees(page, "502 expirations received");
  assert.equal((await fed(page)()).length, 200);
  await sees(page.getByRole("table", { name: "Subscriptions" }), "502");
});

test("a feed that falls behind retention says how much it missed, and goes on", async (context) => {
  const server = await serve(context);
  await server.create({ defaultTimeToLive: 1, eventRetention: "60s" });
  const page = await visit(context, browser, server.address, "#/containers/c/expirations");
  const stats = () => server.call("AdminService/GetContainerStats", { container: "c" });
  await sees(page, /^Live$/);
  await press(page, "Pause");
  await server.write({ id: "missed" });
  await server.advance(1);
  await becomes(async () => (await stats()).retainedExpirationCount, "1");
  await server.advance(3600);
  await becomes(async () => (await stats()).retainedExpirationCount, "0");
  await server.write({ id: "later" });
  await server.advance(1);

  await press(page, "Resume");
  await sees(page, "1 expiration passed out of retention");
  await becomes(fed(page), ["later"]);
});

test("a token is asked for, kept in the tab alone, and held to its roles", async (context) => {
  const tokens = join(scratch, "tokens");
  const entry = (role) =>
    JSON.stringify({ name: role, sha256: createHash("sha256").update(role).digest("hex"), roles: [role] });
  writeFileSync(tokens, ["admin", "read", "write"].map(entry).join("\n"));
  const server = await serve(context, ["--test-clock", "--tokens", tokens]);
  await server.call("AdminService/CreateContainer", { container: "c", defaultTimeToLive: 60 }, "admin");
  await server.call("ItemService/CreateItem", { container: "c", json: '{"id":"a"}' }, "write");
  await server.call("TestClockService/AdvanceTime", { duration: "20s" }, "admin");
  const page = await visit(context, browser, server.address);
  const signIn = (token) =>
    page
      .getByLabel("Token")
      .fill(token)
      .then(() => press(page, "Sign in"));

  await signIn("guess");
  await sees(page, "TOKEN_INVALID");
  await signIn("read");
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
  await signIn("admin");
  await sees(page, "TTL: 1 minute");
  writeFileSync(tokens, entry("read"));
  await sees(page, "TOKEN_INVALID");
});

test("without the control plane, the console says so and opens a container by name", async (context) => {
  const server = await serve(context);
  await server.create({ defaultTimeToLive: 60 });
  await server.write({ id: "a" });
  const page = await visit(context, browser, server.address);
  // The server answers so only on an address other than loopback, which no test opens.
  await page.route("**/lapsedb.v1.AdminService/*", (route) =>
    route.fulfill({ status: 501, json: { error: { code: "UNIMPLEMENTED", message: "" } } }),
  );
  await page.reload();
  await sees(page, "The control plane is not served here");
  await page.getByLabel("Container name").fill("c");
  await press(page, "Open");
  await becomes(timers(page), ["1m 00s"]);
  await server.advance(60);
  await becomes(timers(page), ["Expired"]);
  await follow(page, "Expirations");
  await becomes(fed(page), ["a"]);
});

test("a narrow, dark window fits every view, and the keyboard opens and closes an item", async (context) => {
  const server = await serve(context);
  await server.create({ defaultTimeToLive: 60 });
  const id = "long".repeat(100);
  await server.write({ id });
  const page = await visit(context, browser, server.address, "", {
    viewport: { width: 360, height: 700 },
    colorScheme: "dark",
  });
  const fits = async () => assert.equal(await page.evaluate("document.documentElement.scrollWidth"), 360);
  const focused = () => page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.textContent");

  await sees(page, "1 minute");
  await fits();
  await follow(page.getByRole("table"), "c");
  await items(page).waitFor();
  for (let presses = 0; presses < 20 && (await focused()) !== id; presses++) await page.keyboard.press("Tab");
  await page.keyboard.press("Enter");
  await becomes(focused, "Item JSON");
  await fits();
  await page.keyboard.press("Escape");
  await becomes(focused, id);

  await follow(page, "Settings");
  await sees(page, "Current: 1 item");
  await fits();
  await server.advance(60);
  await follow(page, "Expirations");
  await becomes(fed(page), [id]);
  await fits();
});

// The console as a whole: from a new container to an expiry, on any screen.

import assert from "node:assert/strict";
import { test } from "node:test";

import { dialog, fed, items, open, save, text, timers } from "./page.js";
import { becomes, follow, press, sees, serve, serveStored, visit } from "./support.js";

test("a container goes through the three TTL modes, and an item counts down into the feed", async (context) => {
  const server = await serve(context);
  const page = await visit(context, server.address);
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
  await dialog(page).getByLabel("Name").fill("a#b");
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
  const server = await serveStored(context);
  await server.create({ defaultTimeToLive: 3000 });
  await server.write({ id: "a" });
  const page = await visit(context, server.address);
  await page.clock.setFixedTime("2001-01-01");
  await follow(page.getByRole("table"), "c");
  await sees(items(page), /^4\dm \d\ds$/);
  await open(page, "a");
  await save(page, '{"id":"a","ttl":1}');
  await becomes(timers(page), ["Expired"]);
  await follow(page, "Expirations");
  await becomes(fed(page), ["a"]);
});

test("markup in names, ids, bodies and errors stays text", async (context) => {
  const markup = '<img src=x onerror="document.title=1"><b>&amp;%';
  const server = await serve(context);
  await server.create({ container: markup, defaultTimeToLive: 60 });
  await server.call("AdminService/CreateSubscription", { container: markup, subscription: markup });
  await server.write({ id: markup, [markup]: "</textarea><script>document.title=1</script>" }, markup);
  const page = await visit(context, server.address);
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
  await inert();
  await follow(page, "Subscriptions");
  await follow(page.getByRole("table"), markup);
  await sees(page.getByRole("table", { name: "Backlog" }), markup);
  await inert();
  assert.equal(await page.title(), `${markup} · LapseDB`);

  await page.getByLabel("Open a container by name").fill("<img src=y>");
  await page.keyboard.press("Enter");
  await sees(page, 'There is no container "<img src=y>"');
  await inert();
});

test("a narrow, dark window fits every view, and the keyboard opens and closes an item", async (context) => {
  const server = await serve(context);
  await server.create({ defaultTimeToLive: 60 });
  const id = "long".repeat(100);
  await server.write({ id });
  const page = await visit(context, server.address, "", {
    viewport: { width: 360, height: 700 },
    colorScheme: "dark",
  });
  const fits = async () => assert.ok((await page.evaluate("document.documentElement.scrollWidth")) <= 360);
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

  await server.call("AdminService/CreateIndex", { container: "c", index: "long".repeat(50), paths: ["/a"] });
  await follow(page, "Indexes");
  await sees(page, "Ready");
  await fits();
  await follow(page, "Settings");
  await sees(page, "Current: 1 item");
  await fits();
  await server.advance(60);
  await follow(page, "Expirations");
  await becomes(fed(page), [id]);
  await fits();
  await server.call("AdminService/CreateSubscription", { container: "c", subscription: "mail", fromOldest: true });
  await follow(page, "Subscriptions");
  await sees(page, "Pull");
  await fits();
  await follow(page, "mail");
  await sees(page, "Waiting");
  await fits();
});

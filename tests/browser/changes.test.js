// The change feed: its setting, and its live view.

import assert from "node:assert/strict";
import { test } from "node:test";

import { CHANGES, SETTINGS, dialog } from "./page.js";
import { becomes, follow, press, relay, sees, serve, serveStored, visit } from "./support.js";

const ALL = "CHANGE_FEED_ALL_VERSIONS";
/** The id and the cause of each row, newest first. */
const shown = (page) => () => page.getByRole("table", { name: "Changes" }).locator("strong, .pill").allTextContents();
const setting = (server) => async () => (await server.stats()).container.changeFeed;
const update = (server, changeFeed) => server.call("AdminService/UpdateContainer", { container: "c", changeFeed });

async function choose(page, name) {
  await page.getByRole("radiogroup", { name: "Change feed" }).getByRole("radio", { name }).check();
  await press(page, "Save Change feed");
}

test("the feed is turned on, and shows each cause of a change", async (context) => {
  const server = await serveStored(context);
  await server.create({ defaultTimeToLive: -1 });
  const page = await visit(context, server.address, CHANGES);
  await follow(page, "Turn it on");
  await choose(page, "All versions");
  await becomes(setting(server), ALL);
  await follow(page, "Changes");
  await sees(page, /^Live$/);

  await server.write({ id: "a", text: "<b>first" });
  await server.write({ id: "a", text: "second" });
  await server.call("ItemService/DeleteItem", { container: "c", id: "a" });
  await server.write({ id: "b", ttl: 1 });
  await becomes(shown(page), ["b", "Expired", "b", "Created", "a", "Deleted", "a", "Replaced", "a", "Created"]);
  await page.locator("summary").last().click();
  await sees(page.locator("details[open] pre"), '"<b>first"');
});

test("keeping less is asked about, and all versions cannot go with expirations that carry only the key", async (context) => {
  const server = await serve(context);
  await server.create({ changeFeed: ALL });
  const page = await visit(context, server.address, SETTINGS);
  await choose(page, "Latest versions");
  await press(dialog(page), "Cancel");
  assert.equal(await setting(server)(), ALL);
  await choose(page, "No feed");
  await press(dialog(page), "Discard and save");
  await becomes(setting(server), "CHANGE_FEED_OFF");

  await page.getByLabel("Expirations carry only").check();
  await press(page, "Save Throughput and expirations");
  await becomes(async () => (await server.stats()).container.keyOnlyEvents, true);
  await choose(page, "All versions");
  await sees(page.getByRole("alert"), "cannot go with expirations that carry only the key");
});

test("the view follows a setting that is changed elsewhere, and replays the latest versions", async (context) => {
  const server = await serve(context);
  await server.create({ shardCount: 2 });
  await server.write({ id: "old" });
  const page = await visit(context, server.address, CHANGES);
  await sees(page, "The change feed is off");
  await update(server, "CHANGE_FEED_LATEST");
  await sees(page, /^Live$/);
  await server.advance(1);
  await server.write({ id: "new" });
  await becomes(shown(page), ["new", "Created"]);
  await press(page, "Replay the log");
  await becomes(shown(page), ["new", "Created", "old", "Created"]);

  await update(server, ALL);
  await server.advance(1);
  await server.call("ItemService/DeleteItem", { container: "c", id: "old" });
  await becomes(shown(page), ["old", "Deleted", "new", "Created", "old", "Created"]);
  await update(server, "CHANGE_FEED_OFF");
  await sees(page, "The change feed is off");
});

test("the view resumes after a lost connection, and says when retention has passed it", async (context) => {
  const server = await serve(context);
  await server.create({ changeFeed: ALL, eventRetention: "60s" });
  const link = await relay(context, server.address);
  const page = await visit(context, link.address, CHANGES);
  await sees(page, /^Live$/);
  await server.write({ id: "before" });
  await becomes(shown(page), ["before", "Created"]);
  link.cut();
  await sees(page, "Reconnecting");
  await server.write({ id: "during" });
  link.mend();
  await becomes(shown(page), ["during", "Created", "before", "Created"]);

  await press(page, "Pause");
  await server.write({ id: "missed" });
  await server.advance(3600);
  await server.write({ id: "later" });
  await press(page, "Resume");
  await sees(page, "Some changes passed out of retention");
  await becomes(shown(page), ["later", "Created", "during", "Created", "before", "Created"]);
});

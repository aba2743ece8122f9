// A container's settings.

import assert from "node:assert/strict";
import { test } from "node:test";

import { ITEMS, SETTINGS, dialog } from "./page.js";
import { becomes, follow, press, sees, serve, serveStored, visit } from "./support.js";

test("a change that expires items at once is counted, and asked about", async (context) => {
  const server = await serve(context);
  await server.create();
  for (const id of ["a", "b"]) await server.write({ id });
  await server.advance(7200);
  await server.write({ id: "young" });
  const live = async () => (await server.stats()).liveItemCount;
  const page = await visit(context, server.address, SETTINGS);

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

test("a shorter retention is asked about, and a longer one is not", async (context) => {
  const server = await serveStored(context);
  await server.create({ eventRetention: "7200s" });
  const page = await visit(context, server.address, SETTINGS);
  const retention = async () => (await server.stats()).container.eventRetention;
  const keep = async (hours) => {
    await page.getByLabel("Keep expirations for", { exact: true }).fill(hours);
    await press(page, "Save Throughput and expirations");
  };

  await keep("1");
  await sees(dialog(page), "older than 1 hour will be erased");
  await press(dialog(page), "Cancel");
  assert.equal(await retention(), "7200s");
  await keep("3");
  await sees(page, "Settings saved");
  await keep("1");
  await press(dialog(page), "Erase and save");
  await becomes(retention, "3600s");
});

test("settings follow a change made elsewhere, and what is being typed stays", async (context) => {
  const server = await serveStored(context);
  await server.create();
  const page = await visit(context, server.address, SETTINGS);
  const budget = page.getByLabel("Request units per second");
  await budget.fill("500");
  await server.call("AdminService/SetDefaultTimeToLive", { container: "c", seconds: 120 });
  await becomes(() => page.getByLabel("Default time to live", { exact: true }).inputValue(), "2");
  await press(page, "Save Throughput and expirations");
  await sees(page, "500 RU/s");

  await budget.fill("600");
  await server.call("AdminService/UpdateContainer", { container: "c", requestUnitsPerSecond: 700 });
  await sees(page, "This was changed elsewhere");
  await press(page, "Save Throughput and expirations");
  await sees(page.getByRole("alert"), "The container was changed elsewhere.");
  assert.equal(await budget.inputValue(), "600");
  await press(page, "Load the latest");
  await becomes(() => budget.inputValue(), "700");
});

test("an error calls a field by its label, and leaves the user's own words alone", async (context) => {
  const server = await serveStored(context);
  await server.create({ container: "shard_count" });
  const page = await visit(context, server.address);
  await press(page, "New container");
  for (const [label, wrong, error, right] of [
    ["Name", "a#b", "The name must not contain", "shard_count"],
    ["Partition key path", "user", "The partition key path must be", ""],
    ["Absolute deadline path", "/id", "The absolute deadline path must not", ""],
    ["Request units per second", "3", "Request units per second must be", ""],
  ]) {
    await dialog(page).getByLabel(label).fill(wrong);
    await press(dialog(page), "Create");
    await sees(page.getByRole("alert"), error);
    await dialog(page).getByLabel(label).fill(right);
  }
  await press(dialog(page), "Create");
  await sees(page.getByRole("alert"), '"shard_count"');
});

test("the forecast takes in a ttl far beyond the default, or says that there is one", async (context) => {
  const server = await serve(context);
  await server.create({ defaultTimeToLive: 60 });
  await server.write({ id: "short" });
  await server.write({ id: "long", ttl: 20 * 86400 });
  const page = await visit(context, server.address, SETTINGS);
  await sees(page, "Current: 2 items");
  await page.getByLabel("Forecast horizon").selectOption("Next 1 hour");
  await sees(page, "More items expire after this period, the last within 20 days.");
  await sees(page, "Current: 1 item");

  await server.write({ id: "longest", ttl: 2 ** 31 - 1 });
  await page.getByLabel("Forecast horizon").selectOption("");
  await sees(page, "Current: 3 items");
});

test("a forecast that the server cut short gives its total as a lower bound", async (context) => {
  const server = await serve(context);
  await server.create({ defaultTimeToLive: 60 });
  await server.write({ id: "a" });
  const page = await visit(context, server.address, ITEMS);
  // The server cuts only a forecast of more items than a test should write.
  await page.route("**/ForecastExpirations", async (route) => {
    const json = await server.call("AdminService/ForecastExpirations", route.request().postDataJSON());
    await route.fulfill({ json: { ...json, truncateTime: json.startTime } });
  });
  await follow(page, "Settings");
  await sees(page, "Current: at least 1 item");
  await sees(page, "are too low");
});

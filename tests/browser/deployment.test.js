// The console as it is deployed: on a stored container and the real clock, over TLS and behind a proxy.

import assert from "node:assert/strict";
import { test } from "node:test";

import { dialog, fed, save } from "./page.js";
import { becomes, certificate, follow, press, proxy, sees, serveStored, visit } from "./support.js";

/** Takes an item from a new container to the feed and a backlog, and seeks past it. */
async function journey(context, url) {
  const page = await visit(context, url, "", { ignoreHTTPSErrors: true });
  await press(page, "Create your first container");
  await dialog(page).getByLabel("Name").fill("c");
  await page.getByLabel("Shards").fill("4");
  await page.getByRole("radio", { name: "On (no default)" }).check();
  await press(dialog(page), "Create");
  await follow(page, "Subscriptions");
  await press(page, "New subscription");
  await dialog(page).getByLabel("Name").fill("mail");
  await press(dialog(page), "Create");
  await follow(page, "Items");
  await press(page, "Write an item");
  await save(page, '{"id":"a","ttl":2}');
  await sees(page, "Saved for");
  await follow(page, "Expirations");
  await becomes(fed(page), ["a"]);

  await follow(page, "Subscriptions");
  await follow(page, "mail");
  await sees(page.getByRole("table", { name: "Backlog" }), "Waiting");
  await press(page, "Seek");
  await dialog(page).getByRole("radio", { name: "Now" }).check();
  await press(dialog(page), "Seek");
  await press(dialog(page), "Skip 1 expiration");
  await sees(page, "No expiration is waiting");
  assert.equal(await page.evaluate("location.protocol"), "https:");
}

test("the console works over the server's own TLS", async (context) => {
  const { cert, key } = certificate();
  const server = await serveStored(context, ["--tls-cert", cert, "--tls-key", key]);
  await journey(context, `https://${server.address}/`);
});

test("the console works under a path of a proxy that provides TLS", async (context) => {
  const server = await serveStored(context);
  await journey(context, await proxy(context, server.address));
});

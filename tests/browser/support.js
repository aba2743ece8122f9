// A real server and a real browser for each test. Both stay on loopback.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { mkdtempSync, readFileSync, rmSync } from "node:fs";
import { request } from "node:http";
import { createServer as createTlsServer } from "node:https";
import { connect, createServer } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import process from "node:process";
import { createInterface } from "node:readline";
import { pipeline } from "node:stream";
import { after } from "node:test";
import { setTimeout } from "node:timers/promises";
import { URL, fileURLToPath } from "node:url";

import { chromium } from "playwright-core";

const PROGRAM = fileURLToPath(new URL("../../target/debug/lapsedb", import.meta.url));
/** How long to wait for what should happen at once. It only ends a failing test. */
const PATIENCE = 30_000;

let launched;
after(async () => (await launched)?.close());

function launch() {
  const executablePath = process.env.CHROMIUM ?? execFileSync("which", ["chromium"], { encoding: "utf8" }).trim();
  return chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
}

const folders = mkdtempSync(join(tmpdir(), "lapsedb-console-"));
after(() => rmSync(folders, { recursive: true, maxRetries: 5 }));

/** An empty folder. */
export const scratch = () => mkdtempSync(join(folders, "test-"));

/** A server on the real clock, with a store of its own: in PostgreSQL, if LAPSEDB_TEST_POSTGRES names a server. */
export function serveStored(context, flags = []) {
  const [postgres, database] = [process.env.LAPSEDB_TEST_POSTGRES, `test_${randomBytes(8).toString("hex")}`];
  if (!postgres) return start(context, ["--data-dir", join(scratch(), "data"), ...flags]);
  execFileSync("psql", ["-qX", `${postgres}/postgres`, "-c", `CREATE DATABASE ${database} TEMPLATE template0`]);
  return start(context, ["--postgres", `${postgres}/${database}`, ...flags]);
}

/** A server whose clock moves only by `advance`. Such a one always keeps its store in memory. */
export const serve = (context, flags = []) => start(context, ["--test-clock", ...flags]);

/** `context` is a test's, and stops the server when the test ends. */
async function start(context, flags) {
  const addresses = ["--listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0"];
  const server = spawn(PROGRAM, ["serve", ...addresses, "--log-format", "json", ...flags], {
    env: {},
    stdio: ["ignore", "ignore", "pipe"],
  });
  context.after(() => server.kill("SIGKILL"));
  const address = await new Promise((resolve, reject) => {
    let log = "";
    server.on("error", reject).on("close", () => reject(new Error(`the server exited: ${log}`)));
    createInterface(server.stderr).on("line", (line) =>
      line.includes('"serving"') ? resolve(JSON.parse(line).http) : (log += line),
    );
  });

  async function call(method, request, token) {
    const headers = { "content-type": "application/json", ...(token && { authorization: `Bearer ${token}` }) };
    const response = await fetch(`http://${address}/api/lapsedb.v1.${method}`, {
      method: "POST",
      headers,
      body: JSON.stringify(request),
    });
    const reply = await response.json();
    assert.ok(response.ok, JSON.stringify(reply));
    return reply;
  }
  return {
    address,
    call,
    create: (settings) => call("AdminService/CreateContainer", { container: "c", ...settings }),
    write: (item, container = "c") =>
      call("ItemService/UpsertItem", { container, json: typeof item === "string" ? item : JSON.stringify(item) }),
    stats: () => call("AdminService/GetContainerStats", { container: "c" }),
    advance: (seconds) => call("TestClockService/AdvanceTime", { duration: `${seconds}s` }),
  };
}

/** The files of a certificate that has signed itself. */
export function certificate() {
  const [cert, key] = [join(scratch(), "cert.pem"), join(scratch(), "key.pem")];
  const options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=localhost".split(" ");
  execFileSync("openssl", [...options, "-out", cert, "-keyout", key], { stdio: "pipe" });
  return { cert, key };
}

/** Provides TLS, and serves the console under /lapsedb/. Returns that URL. */
export async function proxy(context, address) {
  const { cert, key } = certificate();
  const listener = createTlsServer({ cert: readFileSync(cert), key: readFileSync(key) }, (asked, reply) => {
    if (!asked.url.startsWith("/lapsedb/")) return reply.writeHead(404).end();
    const { method, headers, url } = asked;
    const passed = request(`http://${address}${url.slice("/lapsedb".length)}`, { method, headers }, (answer) =>
      pipeline(answer, reply.writeHead(answer.statusCode, answer.headers), () => {}),
    );
    asked.pipe(passed.on("error", () => reply.destroy()));
  });
  context.after(() => listener.close().closeAllConnections());
  await once(listener.listen(0, "127.0.0.1"), "listening");
  return `https://127.0.0.1:${listener.address().port}/lapsedb/`;
}

/**
 * The test fails on any uncaught error, breach of the content security policy, or request elsewhere.
 * `address` is a host and port, or the page's whole URL. With LAPSEDB_TEST_PROXY set, the former goes through `proxy`.
 */
export async function visit(context, address, hash = "", options = {}) {
  const browser = await (launched ??= launch());
  if (process.env.LAPSEDB_TEST_PROXY && !address.includes("://")) {
    [address, options] = [await proxy(context, address), { ignoreHTTPSErrors: true, ...options }];
  }
  const page = await browser.newPage({ viewport: { width: 1360, height: 860 }, ...options });
  const [faults, root] = [[], address.includes("://") ? address : `http://${address}/`];
  page.setDefaultTimeout(PATIENCE);
  page.on("pageerror", (error) => faults.push(error.stack));
  page.on("console", (message) => /Content Security|Trusted/.test(message.text()) && faults.push(message.text()));
  page.on("request", (request) => request.url().startsWith(root) || faults.push(request.url()));
  context.after(async () => {
    await page.close();
    assert.deepEqual(faults, []);
  });
  await page.goto(root + hash);
  return page;
}

export const press = (scope, name) => scope.getByRole("button", { name, exact: true }).click();
export const follow = (page, name) => page.getByRole("link", { name, exact: true }).click();
export const sees = (scope, text) => scope.getByText(text).filter({ visible: true }).first().waitFor();

/** Waits until `read` gives `expected`. */
export async function becomes(read, expected) {
  for (const start = Date.now(); Date.now() - start < PATIENCE; await setTimeout(50)) {
    if (JSON.stringify(await read()) === JSON.stringify(expected)) return;
  }
  assert.deepEqual(await read(), expected);
}

/** Passes connections on to a server, until it is cut. */
export async function relay(context, address) {
  const sockets = new Set();
  let broken = false;
  const listener = createServer((near) => {
    if (broken) return near.destroy();
    const far = connect(Number(address.split(":")[1]), "127.0.0.1");
    for (const socket of [near, far]) sockets.add(socket.on("error", () => {}));
    near.pipe(far).pipe(near);
  });
  const cut = () => {
    broken = true;
    sockets.forEach((socket) => socket.destroy());
  };
  context.after(() => (cut(), listener.close()));
  await once(listener.listen(0, "127.0.0.1"), "listening");
  return { address: `127.0.0.1:${listener.address().port}`, cut, mend: () => (broken = false) };
}

/** Makes a slow connection: calls of `method` reach the server, and their replies wait for `release`. */
export async function delay(page, method) {
  let release, arrive;
  const [released, arrived] = [new Promise((done) => (release = done)), new Promise((done) => (arrive = done))];
  await page.route(`**/${method}`, async (route) => {
    // The page may have given the call up, or closed.
    const response = await route.fetch().catch(() => undefined);
    arrive();
    await released;
    await (response ? route.fulfill({ response }) : route.abort()).catch(() => {});
  });
  return { arrived, release };
}

/** The server answers so only on an address other than loopback, which no test opens. */
export async function loseControlPlane(page) {
  await page.route("**/lapsedb.v1.AdminService/*", (route) =>
    route.fulfill({ status: 501, json: { error: { code: "UNIMPLEMENTED", message: "" } } }),
  );
  await page.reload();
}

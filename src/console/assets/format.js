// Numbers, durations and settings in words.

/** @type {[string, number][]} */
export const UNITS = [
  ["seconds", 1],
  ["minutes", 60],
  ["hours", 3600],
  ["days", 86400],
  ["weeks", 604800],
];

const numbers = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });
const instants = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

/** @param {number | string} value */
export const number = (value) => numbers.format(Number(value));

/** @param {number | string} value @param {string} noun */
export const count = (value, noun) => `${number(value)} ${noun}${Number(value) === 1 ? "" : "s"}`;

/** @param {string | number} time */
export const instant = (time) => instants.format(new Date(time));

/** @param {string} text */
export const sentence = (text) =>
  text.replace(/^[a-z](?=[a-z]*:? )/, (first) => first.toUpperCase()).replace(/[^.?]$/, "$&.");

/** @param {string} value */
export function bytes(value) {
  const power = Math.min(4, Math.floor(Math.log2(Number(value) || 1) / 10));
  return `${number((Number(value) / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** The largest unit that divides a number of seconds, weeks aside. @param {number} seconds */
export const unitOf = (seconds) => UNITS.slice(0, -1).findLast(([, size]) => seconds % size === 0) ?? UNITS[0];

/** Exactly: "90 minutes". @param {number} seconds */
export function duration(seconds) {
  const [name, size] = unitOf(seconds);
  return count(seconds / size, name.slice(0, -1));
}

/** By its two largest units: "1h 30m". @param {number} milliseconds */
export function span(milliseconds) {
  const all = Math.ceil(milliseconds / 1000);
  const parts = [all / 86400, (all / 3600) % 24, (all / 60) % 60, all % 60].map(Math.floor);
  const first = parts.findIndex((part, place) => part > 0 || place === 3);
  const next = first < 3 ? ` ${String(parts[first + 1]).padStart(2, "0")}${"dhms"[first + 1]}` : "";
  return `${number(parts[first])}${"dhms"[first]}${next}`;
}

/** Rounded up to one unit: "3 days". @param {number} seconds */
export function roughly(seconds) {
  const [name, size] = UNITS.slice(0, -1).findLast(([, size]) => seconds >= size) ?? UNITS[0];
  return count(Math.ceil(seconds / size), name.slice(0, -1));
}

/** @param {number} milliseconds */
export const lag = (milliseconds) =>
  milliseconds < 10_000 ? `${number(Math.round(milliseconds))} ms` : span(milliseconds);

/** @param {number | undefined} seconds */
export const ttlMode = (seconds) =>
  seconds === undefined ? "Off" : seconds === -1 ? "On (no default)" : duration(seconds);

/** @param {Container} container */
export const throughput = ({ requestUnitsPerSecond: budget }) => (budget ? `${number(budget)} RU/s` : "Serverless");

/** With quotes on a string, so that "1" and 1 differ. @param {PartitionKey} key @returns {string} */
export function partitionKey(key) {
  if (Array.isArray(key)) return key.map(partitionKey).join(" › ");
  return key instanceof Object ? "(none)" : JSON.stringify(key);
}

export const DEFAULT_DATABASE = "default";

/** A container's database, and its name there. @param {string} full */
export function splitName(full) {
  const slash = full.indexOf("/");
  return slash < 0 ? [DEFAULT_DATABASE, full] : [full.slice(0, slash), full.slice(slash + 1)];
}

/** A container's name as the server gives it: a bare one in the default database. @param {string} typed */
export const fullName = (typed) => typed.replace(/^default\/(?=[^/]+$)/, "");

/** What is fixed when a container is created. @param {Container} container */
export const layout = ({ partitionKeyPaths, shardCount, expireAtPath }) =>
  [
    partitionKeyPaths.join(" › "),
    shardCount > 1 && `${shardCount} shards`,
    expireAtPath && `deadline at ${expireAtPath}`,
  ]
    .filter(Boolean)
    .join(" · ");

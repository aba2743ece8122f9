// Databases: which containers each has, and creating and deleting one.

import { call } from "./api.js";
import { ask, askToDelete, toast } from "./dialog.js";
import { field, textInput } from "./fields.js";
import { DEFAULT_DATABASE, splitName } from "./format.js";

/** @template {{nextPageToken: string}} Page @param {(request: object) => Promise<Page>} read */
async function allPages(read) {
  const pages = [];
  for (let pageToken = ""; pageToken || pages.length === 0; pageToken = pages[pages.length - 1].nextPageToken) {
    pages.push(await read({ pageSize: 1000, pageToken }));
  }
  return pages;
}

/**
 * Every database with its containers, the default one first. The server lists containers by their full names,
 * which scatters those of the default database, so no single page can be grouped.
 * @param {AbortSignal} [signal] @returns {Promise<Map<string, Container[]>>}
 */
export async function readDatabases(signal) {
  const containers = await allPages((request) => call("AdminService/ListContainers", request, signal));
  const databases = await allPages((request) => call("AdminService/ListDatabases", request, signal));
  const names = [DEFAULT_DATABASE, ...databases.flatMap((page) => page.databases.map(({ name }) => name))];
  const grouped = new Map(names.map((name) => [name, /** @type {Container[]} */ ([])]));
  for (const container of containers.flatMap((page) => page.containers)) {
    grouped.get(splitName(container.name)[0])?.push(container);
  }
  return grouped;
}

export async function createDatabase() {
  const name = textInput({ required: true });
  const body = [field("Name", name, "A database is a named set of containers, whose full names are database/name.")];
  const work = () => call("AdminService/CreateDatabase", { database: name.value });
  if (await ask({ title: "New database", body, action: "Create", work })) toast("Database created");
}

/** @param {string} database */
export async function deleteDatabase(database) {
  const loss =
    "still has containers. All of them will be deleted, with their items, expirations and subscriptions, " +
    "and no subscriber is told.";
  const remove = (/** @type {boolean} */ force) => call("AdminService/DeleteDatabase", { database, force });
  if (await askToDelete("database", database, loss, remove)) toast("Database deleted");
}

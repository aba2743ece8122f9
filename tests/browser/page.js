// The parts of the page that many tests use.

import { press } from "./support.js";

export const ITEMS = "#/containers/c/items";
export const EXPIRATIONS = "#/containers/c/expirations";
export const INDEXES = "#/containers/c/indexes";
export const SETTINGS = "#/containers/c/settings";
export const CHANGES = "#/containers/c/changes";

export const dialog = (page) => page.getByRole("dialog");
export const editor = (page) => page.getByRole("region", { name: "Item editor" });
export const text = (page) => page.getByLabel("Item JSON");
export const items = (page) => page.getByRole("table", { name: "Items" });
export const timers = (page) => () => items(page).getByRole("timer").allTextContents();
export const fed = (page) => () => page.getByRole("table", { name: "Expirations" }).locator("strong").allTextContents();

export async function open(page, id) {
  await press(items(page), id);
  await editor(page).getByRole("heading", { name: id }).waitFor();
}

export async function save(page, json) {
  await text(page).fill(json);
  await press(editor(page), "Save");
}

export async function query(page, sql) {
  await page.getByLabel("Query", { exact: true }).fill(sql);
  await press(page, "Run");
}

export async function signIn(page, token) {
  await page.getByLabel("Token").fill(token);
  await press(page, "Sign in");
}

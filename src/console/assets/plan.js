// A box for a query, and how the server would find that query's items.

import { call } from "./api.js";
import { containerLink, element } from "./dom.js";

/** Enter submits, and Shift+Enter adds a line. @param {(query: string) => unknown} submit */
export function queryInput(submit) {
  const text = element("textarea", { ariaLabel: "Query", rows: 1, spellcheck: false, className: "mono grow" });
  text.placeholder = "SELECT * FROM c WHERE …";
  text.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    submit(text.value);
  };
  return text;
}

/** The query is not run. @param {string} container @param {string} query @param {AbortSignal} signal */
export async function planOf(container, query, signal) {
  const request = { container, query: query.trim() || "SELECT * FROM c", explain: true };
  const { plan } = await call("ItemService/QueryItems", request, signal);
  const indexes = containerLink(container, "indexes");
  const advice =
    plan === "scan of the container" &&
    /\b(where|order)\b/i.test(query) &&
    location.hash !== indexes &&
    element("a", { href: indexes }, "An index may narrow it");
  return element("p", { className: "inline plan", role: "status" }, "Plan", element("code", {}, plan), advice);
}

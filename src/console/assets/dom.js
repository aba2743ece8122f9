// Builds the page. Strings become text nodes, and nothing here or elsewhere parses markup.

import { may } from "./api.js";

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string | Partial<HTMLElementTagNameMap[Tag]>} [properties] A string is the class.
 * @param {Child[]} children
 */
export function element(tag, properties = {}, ...children) {
  const made = document.createElement(tag);
  Object.assign(made, typeof properties === "string" ? { className: properties } : properties);
  return fill(made, ...children);
}

/** @template {Element} Parent @param {Parent} parent @param {Child[]} children */
export function fill(parent, ...children) {
  parent.replaceChildren(...children.filter((child) => typeof child === "string" || child instanceof Node));
  return parent;
}

/** Leaves the text alone if it is the same, which keeps a selection. @param {Node} node @param {string} text */
export function write(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Makes a test of whether a value differs from the last, so that only then is a part of the page made anew. */
export function changes() {
  /** @type {unknown} */
  let last = Symbol("nothing yet");
  return (/** @type {unknown} */ value) => {
    const differs = value !== last;
    last = value;
    return differs;
  };
}

/** @param {string} tag @param {Record<string, string | number>} attributes @param {Child[]} children */
export function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, String(value));
  return fill(made, ...children);
}

const ICONS = {
  plus: "M8 3v10M3 8h10",
  close: "M4 4l8 8M12 4l-8 8",
  refresh: "M13.5 8a5.5 5.5 0 1 1-1.7-4M13 1.5v3h-3",
  box: "M2 4.5l6-3 6 3v7l-6 3-6-3zM2 4.5l6 3 6-3M8 7.5v7",
  database: "M2.5 3.5c0-2.7 11-2.7 11 0s-11 2.7-11 0v9c0 2.7 11 2.7 11 0v-9M2.5 8c0 2.7 11 2.7 11 0",
  grid: "M2.5 2.5h4v4h-4zM9.5 2.5h4v4h-4zM2.5 9.5h4v4h-4zM9.5 9.5h4v4h-4z",
  clock: "M8 1.5a6.5 6.5 0 1 0 0 13 6.5 6.5 0 0 0 0-13M8 4.5V8l2.5 1.5",
  inbox: "M2 9l2-6h8l2 6v4H2zM2 9h3.5l1 2h3l1-2H14",
  lock: "M3.5 7h9v7h-9zM5.5 7V4.5a2.5 2.5 0 0 1 5 0V7",
  search: "M7 2a5 5 0 1 0 0 10A5 5 0 0 0 7 2M10.7 10.7L14 14",
  alert: "M8 2l6.5 11.5h-13zM8 6.5v3M8 11.5v.1",
  theme: "M13.5 9.5a6 6 0 1 1-7-7 5.2 5.2 0 0 0 7 7",
};

/** @param {keyof ICONS} name */
export const icon = (name) =>
  shape("svg", { class: "icon", viewBox: "0 0 16 16", "aria-hidden": "true" }, shape("path", { d: ICONS[name] }));

/** @param {Child | Child[]} label @param {() => unknown} onclick */
export const button = (label, onclick, className = "") =>
  element("button", { type: "button", className, onclick }, ...[label].flat());

/** @param {keyof ICONS} name @param {string} label @param {() => unknown} onclick */
export const iconButton = (name, label, onclick) =>
  element("button", { type: "button", className: "plain square", title: label, ariaLabel: label, onclick }, icon(name));

/** A token that only monitors starts at a tab that it can see. */
const firstTab = () => (may("monitor") && !may("read") ? "settings" : "items");

/** @param {string} name @param {string} [tab] @param {string} [part] The name of something within the tab. */
export const containerLink = (name, tab = firstTab(), part) =>
  `#/containers/${encodeURIComponent(name)}/${tab}${part ? `/${encodeURIComponent(part)}` : ""}`;

/** @param {string} label @param {string[][]} columns Each a heading and its class. @param {HTMLElement} body */
export function table(label, columns, body) {
  const headings = columns.map(([heading, className = ""]) => element("th", { scope: "col", className }, heading));
  return element("table", { ariaLabel: label }, element("thead", {}, element("tr", {}, ...headings)), body);
}

/** @param {string} title @param {Child[]} rest */
export const cardHead = (title, ...rest) => element("header", "bar", element("h2", {}, title), ...rest);

/** What stands in place of content. @param {keyof ICONS} picture @param {string} title @param {string} text @param {Child[]} actions */
export const empty = (picture, title, text, ...actions) =>
  element("div", "empty", icon(picture), element("h3", {}, title), element("p", {}, text), ...actions);

/** @param {string} text @param {Child[]} actions */
export const notice = (text, ...actions) => element("div", "notice", icon("alert"), element("p", {}, text), ...actions);

/** A row of a description list. @param {string} name @param {Child[]} value */
export const fact = (name, ...value) => [element("dt", {}, name), element("dd", {}, ...value)];

/** @param {string} className @param {() => unknown} submit @param {Child[]} children */
export function form(className, submit, ...children) {
  const made = element("form", className, ...children);
  made.onsubmit = (event) => {
    event.preventDefault();
    submit();
  };
  return made;
}

/** Previous and Next over page tokens. */
export class Pager {
  tokens = [""];
  next = "";
  summary = element("span", { className: "muted grow", role: "status" });

  /** @param {() => unknown} load */
  constructor(load) {
    const turn = (/** @type {string[]} */ tokens) => {
      [this.tokens, this.next] = [tokens, ""];
      load();
    };
    this.back = button("Previous", () => this.tokens.length > 1 && turn(this.tokens.slice(0, -1)));
    this.forward = button("Next", () => this.next && turn([...this.tokens, this.next]));
    this.element = element("footer", "bar", this.summary, this.back, this.forward);
  }

  get token() {
    return this.tokens[this.tokens.length - 1];
  }

  /** @param {string} next @param {string} summary */
  show(next, summary) {
    this.next = next;
    // Not `disabled`, which would drop the keyboard's place.
    this.back.ariaDisabled = String(this.tokens.length === 1);
    this.forward.ariaDisabled = String(!next);
    this.back.hidden = this.forward.hidden = this.tokens.length === 1 && !next;
    this.summary.textContent = this.back.hidden ? summary : `Page ${this.tokens.length} · ${summary}`;
  }
}

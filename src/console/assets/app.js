// The frame around every view: navigation, signing in, and the theme.
//
// The address after `#` says what is shown. Each view is given a signal that is aborted when it
// is left, which ends its calls and timers.

import { Failure, readRoles, session } from "./api.js";
import { repeat } from "./clock.js";
import { containerView } from "./container.js";
import { containersView, createContainer } from "./containers.js";
import { readDatabases } from "./databases.js";
import { hasUnsavedText, mayDiscard, toasts, withdrawQuestions } from "./dialog.js";
import { button, containerLink, element, fill, form, icon, iconButton } from "./dom.js";
import { drafts } from "./drafts.js";
import { attempt, problem } from "./errors.js";
import { field, textInput } from "./fields.js";
import { fullName, splitName } from "./format.js";

const THEME = "lapsedb.theme";
/** The side bar shows no more containers than this. The finder reaches the rest. */
const MOST_LINKS = 1000;

const main = element("main", { tabIndex: -1 });
const links = element("div", "links");
const finder = textInput({ type: "search", placeholder: "Find or open…", ariaLabel: "Open a container by name" });
const creator = iconButton("plus", "Create a container", () => createContainer());
creator.classList.add("for-admins");
const signOut = button("Sign out", leave, "plain");
const home = element("a", { href: "#/" }, icon("grid"), "Overview");
const offline = element(
  "div",
  { className: "offline", role: "alert", hidden: true },
  "The server cannot be reached. Retrying…",
);
const brand = () =>
  element("a", { className: "brand", href: "#/" }, element("img", { src: "assets/icon.svg", alt: "" }), "LapseDB");
const navigation = element(
  "nav",
  { className: "sidebar", ariaLabel: "Containers" },
  brand(),
  home,
  element("div", "group", "Containers", creator),
  form("finder", openNamed, finder),
  links,
  element("footer", {}, iconButton("theme", "Switch between light and dark", switchTheme), signOut),
);
const frame = element(
  "div",
  "frame",
  button("Skip to content", () => main.focus(), "skip"),
  navigation,
  main,
);

/** @type {string[]} */
let names = [];
/** @type {{hash: string, name: string, life: AbortController, showTab: (tab: string, part: string) => unknown}} */
let shown = { hash: "", name: "", life: new AbortController(), showTab() {} };

function place() {
  const [, name = "", tab = "", part = ""] = /^#\/containers\/([^/]+)\/?(\w*)\/?([^/]*)/.exec(location.hash) ?? [];
  try {
    return { name: fullName(decodeURIComponent(name)), tab, part: decodeURIComponent(part) };
  } catch {
    return { name: "", tab: "", part: "" };
  }
}

function route(afresh = false) {
  const { name, tab, part } = place();
  if (afresh || !name || name !== shown.name) {
    shown.life.abort();
    const life = new AbortController();
    const view = name
      ? containerView(name, life.signal)
      : { element: containersView(life.signal, () => loadNames(life.signal)), showTab() {} };
    shown = { hash: "", name, life, showTab: view.showTab };
    fill(main, view.element);
    if (!afresh) main.focus();
    document.title = name ? `${name} · LapseDB` : "LapseDB";
    showNames();
    repeat(15_000, life.signal, () => loadNames(life.signal));
  }
  shown.hash = location.hash;
  shown.showTab(tab, part);
}

/** @param {AbortSignal} signal */
async function loadNames(signal) {
  try {
    await readRoles();
    const found = [...(await readDatabases(signal)).values()].flat().map(({ name }) => name);
    creator.hidden = false;
    if (found.join("\n") === names.join("\n")) return;
    names = found;
    showNames();
  } catch (error) {
    if (Failure.from(error).isOutOfReach) creator.hidden = true;
  }
}

function showNames() {
  const known = !shown.name || names.includes(shown.name) ? names : [shown.name, ...names];
  const link = (/** @type {string} */ name) => {
    const ariaCurrent = name === shown.name ? "page" : null;
    return element(
      "a",
      { href: containerLink(name), title: name, ariaCurrent },
      icon("box"),
      element("span", {}, splitName(name)[1]),
    );
  };
  const found = known.filter((name) => name.toLowerCase().includes(finder.value.toLowerCase())).slice(0, MOST_LINKS);
  const isGrouped = known.some((name) => name.includes("/"));
  const lines = found.flatMap((name, place) => {
    const [database] = splitName(name);
    const isFirst = isGrouped && (place === 0 || database !== splitName(found[place - 1])[0]);
    return [isFirst && element("div", { className: "database clip", title: database }, database), link(name)];
  });
  fill(links, ...lines);
  home.ariaCurrent = shown.name ? null : "page";
}

function openNamed() {
  const name = finder.value.trim();
  const only = links.querySelectorAll("a").length === 1 && names.length > 0 && links.querySelector("a")?.title;
  if (name) location.hash = containerLink(only || name);
  finder.value = "";
  showNames();
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem(THEME, (dataset.theme = dark ? "light" : "dark"));
}

async function leave() {
  if (!(await mayDiscard())) return;
  session.signOut();
  fill(main);
  location.reload();
}

/** Empties the page, as the next token may not be allowed to see what this one did. @param {Failure} failure */
function signIn(failure) {
  if (frame.hidden) return;
  frame.hidden = true;
  drafts.hold();
  withdrawQuestions();
  shown.life.abort();
  names = [];
  [main, links, toasts].forEach((part) => fill(part));
  const errors = element("div", {}, session.token() && problem(failure));
  const token = textInput({ type: "password", required: true, pattern: "\\s*[!-~]+\\s*" });
  const check = async () => {
    session.signIn(token.value.trim());
    await readRoles().catch((error) => {
      session.signOut();
      throw error;
    });
    screen.remove();
    frame.hidden = signOut.hidden = false;
    route(true);
  };
  const screen = form(
    "sign-in card stack",
    () => attempt(screen, errors, check),
    brand(),
    element("h1", {}, "Sign in"),
    field("Token", token, "Make one with “lapsedb token create”. It is kept in this tab until you close it."),
    errors,
    element("button", "primary", "Sign in"),
  );
  session.signOut();
  document.body.append(screen);
  token.focus();
}

addEventListener("hashchange", async () => {
  const wanted = location.hash;
  withdrawQuestions();
  if (frame.hidden) return;
  if (hasUnsavedText()) {
    history.replaceState(null, "", shown.hash);
    if (!(await mayDiscard())) return;
    history.replaceState(null, "", wanted || "#/");
  }
  route();
});
addEventListener("beforeunload", (event) => (hasUnsavedText() || drafts.isHeld()) && event.preventDefault());
finder.oninput = showNames;
session.onRefused = signIn;
session.onContact = (reachable) => (offline.hidden = reachable);
signOut.hidden = !session.token();
document.documentElement.dataset.theme = localStorage.getItem(THEME) ?? "";
document.body.append(frame, offline, toasts);
// If this fails, the view's own calls say why.
await readRoles().catch(() => {});
if (!frame.hidden) route(true);

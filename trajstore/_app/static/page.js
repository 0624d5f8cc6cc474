// Shared by all pages: requests, messages, keyboard shortcuts and live updates.

import { patch } from "./patch.js";

export const root = document.body.dataset.root;
export const byId = (id) => document.getElementById(id);

export function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

// The viewer or its store is out of reach, which is no damage. `watch` tells when it is back.
export class Unreachable extends Error {}

let wasCutOff = false;

function cutOff(reason = "The viewer does not answer. Is it still running?") {
  wasCutOff = true;
  throw new Unreachable(reason);
}

// A reply's status and whole text.
export async function request(address, options) {
  const reply = await fetch(address, options).catch(() => cutOff());
  const text = await reply.text().catch(() => cutOff());
  const isJson = reply.headers.get("Content-Type") === "application/json";
  if (reply.status === 403 && !isJson) cutOff("The viewer was restarted. Open the new address that it printed.");
  if (reply.status > 500) cutOff(isJson ? JSON.parse(text).error : "The viewer or its store is out of reach.");
  return { ok: reply.ok, status: reply.status, text, isJson };
}

// The JSON reply of a route. With a `body`, the request is a POST.
export async function fetchJson(address, body) {
  const posted = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const reply = await request(root + address, body === undefined ? {} : posted);
  const answer = reply.isJson ? JSON.parse(reply.text) : { error: `The viewer answered with ${reply.status}.` };
  if (!reply.ok) throw new Error(answer.error);
  return answer;
}

let hideTimer;

export function showMessage(text, isError = false) {
  const message = Object.assign(byId("message"), { textContent: text.charAt(0).toUpperCase() + text.slice(1), hidden: false });
  message.className = isError ? "error" : "";
  clearTimeout(hideTimer);
  hideTimer = setTimeout(() => (message.hidden = true), isError ? 12000 : 5000);
}

let queue = Promise.resolve();
let isLeaving = false;
let commands = 0;

// Runs edits, updates and navigation one after another, so that quick key presses act in order.
function runInTurn(work) {
  queue = queue.then(() => isLeaving || work()).catch((error) => showMessage(error.message, true));
  return queue;
}

// Whether a command of the user has yet to finish, so that the page may show outdated values.
export const isBusy = () => commands > 0;

// Queues a command of the user. The document gets a "command" event now, and another when it ends.
// `mayMove` says that the command may lead to another episode.
export async function enqueue(work, mayMove = false) {
  commands += 1;
  document.dispatchEvent(new CustomEvent("command", { detail: { mayMove } }));
  await runInTurn(work);
  commands -= 1;
  document.dispatchEvent(new CustomEvent("command", { detail: { mayMove: false } }));
}

function leave(address, message) {
  isLeaving = true;
  if (message) sessionStorage.message = message;
  if (address === location.href) location.reload();
  else location.assign(address);
}

// The browser's back button can bring the page back as it was left.
addEventListener("pageshow", () => (isLeaving = false));

// Between episodes, the back and forward buttons change only the address, so the page is reloaded.
let shownPath = location.pathname;
addEventListener("popstate", () => location.pathname !== shownPath && location.reload());

const liveParts = (page) => [...page.querySelectorAll("[data-live]")];
const liveIds = (page) => String(liveParts(page).map((part) => part.id));

// Fetches the page again, or the one at `address`, and swaps in its `data-live` elements.
// Moving to another episode works this way too, since a browser drops key presses during a page load.
export async function update(address = null, message = "") {
  const reply = await request(address ?? location.href);
  if (address && reply.status === 404) return update(null, message || "That episode has just been deleted.");
  const page = new DOMParser().parseFromString(reply.text, "text/html");
  if (!reply.ok || liveIds(page) !== liveIds(document)) return leave(address ?? location.href, message);
  if (address) history.pushState(null, "", address);
  shownPath = location.pathname;
  for (const part of liveParts(page)) patch(byId(part.id), part);
  document.title = page.title;
  document.body.dataset.stamp = page.body.dataset.stamp;
  document.dispatchEvent(new CustomEvent("updated", { detail: page }));
  if (message) showMessage(message);
}

const byKey = new Map();
const byButton = new Map();
let keyHolds = 0;

// Ignores shortcuts until the commands that are queued so far have finished.
export function holdKeys() {
  keyHolds += 1;
  queue.then(() => (keyHolds -= 1));
}

// Runs `action` for the `keys`, and for a click on the button `id`. Binds nothing if the page lacks
// that button. With a null `id`, binds only the keys.
export function bind(id, keys, action) {
  if (id && !byId(id)) return;
  byButton.set(id, action);
  for (const key of keys) byKey.set(key, action);
}

document.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (!byButton.has(button?.id)) return;
  if (event.detail) button.blur(); // After a mouse click, the space bar must not press it again.
  byButton.get(button.id)(event);
});

document.addEventListener("keydown", (event) => {
  // A dialog that has just closed keeps the focus until the next frame is drawn.
  const isHidden = event.target.matches("dialog:not([open]) *");
  const isTyping = !isHidden && event.target.matches("input:not([type=range], [type=checkbox])");
  const isAsking = keyHolds > 0 || document.querySelector("dialog[open]");
  if (isTyping && event.key === "Escape") event.target.blur();
  // Many keyboards need Alt, or Ctrl and Alt, for a bracket.
  const isCommand = event.metaKey || ((event.ctrlKey || event.altKey) && !"[]".includes(event.key));
  const action = byKey.get(event.key.toLowerCase());
  const isPressing = event.key === " " && event.target.matches("button, summary, select, [type=checkbox]");
  if (!action || isTyping || isAsking || isCommand || isPressing) return;
  event.preventDefault();
  if (!event.repeat || event.key.startsWith("Arrow")) action(event); // A held key edits once.
});

// While a mouse button is down, an update could move what is being clicked or selected.
let isPressed = false;
for (const type of ["pointerdown", "pointermove", "pointerup", "pointercancel"]) {
  addEventListener(type, (event) => (isPressed = event.buttons === 1), true);
}

// Polls the server, updates the page when the store has changed, and calls `updated` with the new
// document. A poll starts the server's quality check, so polling waits for the promise `drawn`.
// Once the viewer answers again after a request was cut off, the document gets a "reconnected" event.
export function watch(drawn, updated) {
  document.addEventListener("updated", (event) => updated(event.detail));
  const catchUp = async () => {
    const { stamp } = await fetchJson("status");
    byId("connection").hidden = true;
    if (stamp !== document.body.dataset.stamp) await runInTurn(() => isPressed || update());
    if (!wasCutOff) return;
    wasCutOff = false;
    document.dispatchEvent(new Event("reconnected"));
  };
  const poll = async () => {
    try {
      if (!document.hidden) await catchUp();
    } catch (error) {
      Object.assign(byId("connection"), { textContent: error.message, hidden: false });
    }
    setTimeout(poll, 700);
  };
  drawn.then(poll, poll);
}

let library;

// The chart library is large, so it is loaded once the page can be seen.
export function plotly() {
  library ??= new Promise((resolve, reject) => {
    const script = Object.assign(element("script"), { src: `${root}plotly.js`, onerror: reject });
    script.onload = () => resolve(window.Plotly);
    document.head.append(script);
  }).catch(() => {
    library = null;
    cutOff();
  });
  return library;
}

export const chartStyle = {
  font: { family: "system-ui, sans-serif", size: 11, color: "#5b6572" },
  showlegend: false,
  hovermode: false,
};

// The query string without `step`: the table's search and order, which an episode's address keeps.
export function tableQuery() {
  const query = new URLSearchParams(location.search);
  query.delete("step");
  return query.size ? `?${query}` : "";
}

if (sessionStorage.message) showMessage(sessionStorage.message);
delete sessionStorage.message;

// What every page has: requests, messages, keys, and the edits of the whole store.

export const root = document.body.dataset.root;
export const byId = (id) => document.getElementById(id);

export function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

export class Unreachable extends Error {}

function request(address, options) {
  return fetch(address, options).catch(() => {
    throw new Unreachable("The viewer does not answer. Is it still running?");
  });
}

export async function ask(address, body) {
  const posted = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const reply = await request(root + address, body === undefined ? {} : posted);
  const answer = await reply.json().catch(() => ({ error: `The viewer answered with ${reply.status}.` }));
  if (!reply.ok) throw new Error(answer.error);
  return answer;
}

let hiding;

export function say(text, isError = false) {
  const message = Object.assign(byId("message"), { textContent: text.charAt(0).toUpperCase() + text.slice(1), hidden: false });
  message.className = isError ? "error" : "";
  clearTimeout(hiding);
  hiding = setTimeout(() => (message.hidden = true), isError ? 12000 : 5000);
}

let queue = Promise.resolve();
let isLeaving = false;

// Edits, updates and leaving the page take turns, so keys in quick succession act in their order.
export function inTurn(work) {
  queue = queue.then(() => isLeaving || work()).catch((error) => say(error.message, true));
  return queue;
}

function leave(address, message) {
  isLeaving = true;
  if (message) sessionStorage.message = message;
  if (address === location.href) location.reload();
  else location.assign(address);
}

// The browser's back button can bring the page back as it was left.
addEventListener("pageshow", () => (isLeaving = false));

// Going back or forth between episodes changes only the address.
let shownPath = location.pathname;
addEventListener("popstate", () => location.pathname !== shownPath && location.reload());

const liveParts = (page) => [...page.querySelectorAll("[data-live]")];
const liveIds = (page) => String(liveParts(page).map((part) => part.id));

// The server makes the page anew, and the parts that can change take the place of the old ones.
// Another episode comes in that way too, since a browser drops the keys that come while it loads.
export async function update(address = null, message = "") {
  const reply = await request(address ?? location.href);
  const page = new DOMParser().parseFromString(await reply.text(), "text/html");
  if (!reply.ok || liveIds(page) !== liveIds(document)) return leave(address ?? location.href, message);
  if (address) history.pushState(null, "", address);
  shownPath = location.pathname;
  const scrolled = document.querySelector(".scrolls")?.scrollLeft;
  for (const part of liveParts(page)) byId(part.id).replaceWith(part);
  document.querySelector(".scrolls")?.scrollTo(scrolled, 0);
  document.title = page.title;
  document.body.dataset.stamp = page.body.dataset.stamp;
  document.dispatchEvent(new CustomEvent("updated", { detail: page }));
  if (message) say(message);
}

// Commits the edit that `change` gives when its turn has come. `elsewhere` may give, for its result,
// another address to go to.
export function edit(change, elsewhere = () => null) {
  return inTurn(async () => {
    const result = await ask("edit", change());
    await update(elsewhere(result), result.message);
  });
}

// Resolves to the dialog's form if the user agrees, and else to null.
export function confirmed(dialog) {
  dialog.returnValue = "";
  dialog.querySelector("form").reset();
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue ? dialog.querySelector("form") : null);
  });
}

const byKey = new Map();
const byButton = new Map();

// Runs `action` for the keys, and for a click on the button with that id. Without it, does neither.
export function bind(id, keys, action) {
  if (id && !byId(id)) return;
  byButton.set(id, action);
  for (const key of keys) byKey.set(key, action);
}

document.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (!byButton.has(button?.id)) return;
  button.blur(); // Or the space bar would press it again.
  byButton.get(button.id)(event);
});

document.addEventListener("keydown", (event) => {
  const isTyping = event.target.matches("input:not([type=range], [type=checkbox]), dialog *");
  if (isTyping && event.key === "Escape") event.target.blur();
  // Many keyboards need Alt, or Ctrl and Alt, for a bracket.
  const isCommand = event.metaKey || ((event.ctrlKey || event.altKey) && !"[]".includes(event.key));
  const action = byKey.get(event.key.toLowerCase());
  if (!action || isTyping || isCommand) return;
  event.preventDefault();
  if (!event.repeat || event.key.startsWith("Arrow")) action(event); // A held key edits once.
});

// Updates the page whenever the store has news, and then calls `updated` with the new document.
// Asking starts the server's check of the episodes, so that waits until the page is `drawn`.
export function watch(drawn, updated) {
  document.addEventListener("updated", (event) => updated(event.detail));
  const look = async () => {
    try {
      const hasNews = !document.hidden && (await ask("status")).stamp !== document.body.dataset.stamp;
      if (hasNews) await inTurn(() => update());
    } catch (error) {
      say(error.message, true);
    }
    setTimeout(look, 700);
  };
  drawn.finally(look);
}

let library;

// The chart library is large, so it is loaded once the page can be seen.
export function plotly() {
  library ??= new Promise((resolve, reject) => {
    const script = Object.assign(element("script"), { src: `${root}plotly.js`, onerror: reject });
    script.onload = () => resolve(window.Plotly);
    document.head.append(script);
  });
  return library;
}

export const chartStyle = {
  font: { family: "system-ui, sans-serif", size: 11, color: "#5b6572" },
  showlegend: false,
  hovermode: false,
};

// The search and the order of the table, which an episode's address carries along.
export function withoutStep() {
  const query = new URLSearchParams(location.search);
  query.delete("step");
  return query.size ? `?${query}` : "";
}

// An episode's page goes to the episode that an undo has changed.
function addressOfUndone({ episode }) {
  const shown = location.pathname.match(/episode\/(\d+)$/)?.[1];
  const isElsewhere = shown !== undefined && episode !== null && Number(shown) !== episode;
  return isElsewhere ? `${root}episode/${episode}${withoutStep()}` : null;
}

bind("undo", ["z"], () => edit(() => ({ action: "undo" }), addressOfUndone));

bind("tag", ["t"], async () => {
  const form = await confirmed(byId("tag-dialog"));
  const name = form?.elements.name.value;
  if (form) edit(() => ({ action: "tag", name }));
});

if (sessionStorage.message) say(sessionStorage.message);
delete sessionStorage.message;

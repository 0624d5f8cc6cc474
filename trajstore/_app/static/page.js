// Shared by all pages: requests, messages, keyboard shortcuts, live updates, undo and tagging.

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

// The JSON reply of a route. With a `body`, the request is a POST.
export async function fetchJson(address, body) {
  const posted = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const reply = await request(root + address, body === undefined ? {} : posted);
  const answer = await reply.json().catch(() => ({ error: `The viewer answered with ${reply.status}.` }));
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

// Runs edits, updates and navigation one after another, so that quick key presses act in order.
export function enqueue(work) {
  queue = queue.then(() => isLeaving || work()).catch((error) => showMessage(error.message, true));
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

// Between episodes, the back and forward buttons change only the address, so the page is reloaded.
let shownPath = location.pathname;
addEventListener("popstate", () => location.pathname !== shownPath && location.reload());

const liveParts = (page) => [...page.querySelectorAll("[data-live]")];
const liveIds = (page) => String(liveParts(page).map((part) => part.id));

// Fetches the page again, or the one at `address`, and swaps in its `data-live` elements.
// Moving to another episode works this way too, since a browser drops key presses during a page load.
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
  if (message) showMessage(message);
}

// Queues an edit. `change()` builds it when its turn comes. `nextAddress(result)` may name a page to
// go to afterwards.
export function edit(change, nextAddress = () => null) {
  return enqueue(async () => {
    const result = await fetchJson("edit", change());
    await update(nextAddress(result), result.message);
  });
}

// Resolves to the dialog's form if the user agrees, and else to null.
export function showDialog(dialog) {
  dialog.returnValue = "";
  dialog.querySelector("form").reset();
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue ? dialog.querySelector("form") : null);
  });
}

const byKey = new Map();
const byButton = new Map();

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

// Polls the server, updates the page when the store has changed, and calls `updated` with the new
// document. A poll starts the server's quality check, so polling waits for the promise `drawn`.
export function watch(drawn, updated) {
  document.addEventListener("updated", (event) => updated(event.detail));
  const poll = async () => {
    try {
      const hasChanged = !document.hidden && (await fetchJson("status")).stamp !== document.body.dataset.stamp;
      if (hasChanged) await enqueue(() => update());
    } catch (error) {
      showMessage(error.message, true);
    }
    setTimeout(poll, 700);
  };
  drawn.finally(poll);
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

// The query string without `step`: the table's search and order, which an episode's address keeps.
export function tableQuery() {
  const query = new URLSearchParams(location.search);
  query.delete("step");
  return query.size ? `?${query}` : "";
}

// The address of the episode that an undo has changed, if another episode is shown. Otherwise null.
function addressOfUndone({ episode }) {
  const shown = location.pathname.match(/episode\/(\d+)$/)?.[1];
  const isElsewhere = shown !== undefined && episode !== null && Number(shown) !== episode;
  return isElsewhere ? `${root}episode/${episode}${tableQuery()}` : null;
}

bind("undo", ["z"], () => edit(() => ({ action: "undo" }), addressOfUndone));

bind("tag", ["t"], async () => {
  const form = await showDialog(byId("tag-dialog"));
  const name = form?.elements.name.value;
  if (form) edit(() => ({ action: "tag", name }));
});

if (sessionStorage.message) showMessage(sessionStorage.message);
delete sessionStorage.message;

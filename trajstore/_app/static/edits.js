// Sending edits, listing those that failed, undo, tagging, and edits of all the episodes of a search.

import { bind, byId, element, enqueue, fetchJson, root, tableQuery, Unreachable, update } from "./page.js";

// This tab's name, its next undo and its failed edits. `tab` is saved to sessionStorage when a page
// is left, and the next page removes it from there. A browser copies sessionStorage into a duplicated
// tab, which would otherwise get this tab's name and undo its edits.
let tab = { name: String(Math.random()), undo: null, failures: [] };

function takeTab() {
  if (sessionStorage.tab) tab = JSON.parse(sessionStorage.tab);
  delete sessionStorage.tab;
  showTab();
}

function showTab() {
  if (!byId("undo")) return; // The viewer only reads.
  Object.assign(byId("undo"), { disabled: !tab.undo, title: tab.undo ?? "Nothing to undo" });
  byId("failures").hidden = !tab.failures.length;
  byId("failures").querySelector("ul").replaceChildren(...tab.failures.map((text) => element("li", text)));
}

takeTab();
addEventListener("pageshow", takeTab);
addEventListener("pagehide", () => (sessionStorage.tab = JSON.stringify(tab)));

// Lists a failure until the user dismisses it.
export function showFailure(text) {
  tab.failures.push(text);
  showTab();
}

// Queues an edit. `build()` gives the change when its turn comes, or null for none.
// `nextAddress(result)` may name a page to go to afterwards.
export function edit(build, nextAddress = null) {
  return enqueue(async () => {
    const change = await build();
    if (!change) return;
    const result = await fetchJson("edit", { ...change, tab: tab.name }).catch((error) => {
      const outcome = error instanceof Unreachable ? "Perhaps not saved" : "Not saved";
      const where = change.episode === undefined ? "" : ` in episode ${change.episode}`;
      showFailure(`${outcome} (${change.key ?? change.action}${where}): ${error.message}`);
    });
    if (!result) return;
    tab.undo = result.undo;
    showTab();
    await update(nextAddress?.(result), result.message);
  }, nextAddress !== null);
}

// Resolves to the values of the dialog's fields if the user agrees, and else to null.
function showDialog(dialog) {
  dialog.returnValue = "";
  dialog.querySelector("form").reset();
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue ? Object.fromEntries(new FormData(dialog.querySelector("form"))) : null);
  });
}

// Whether the user agrees to lose steps. No button has the focus, so no stray key closes the dialog.
export async function askToRemove(question, verb) {
  const dialog = byId("remove-dialog");
  dialog.querySelector("h2").textContent = question;
  dialog.querySelector(".danger").textContent = verb;
  return (await showDialog(dialog)) !== null;
}

// The address of the episode that an undo has changed, if another episode is shown. Otherwise null.
function addressOfUndone({ episode }) {
  const shown = location.pathname.match(/episode\/(\d+)$/)?.[1];
  const isElsewhere = shown !== undefined && episode !== null && Number(shown) !== episode;
  return isElsewhere ? `${root}episode/${episode}${tableQuery()}` : null;
}

// The episodes of the search, on all its pages. An edit names them, so it gets none that come later.
async function findMatches() {
  const isSearched = byId("search").elements.search.value === (new URLSearchParams(location.search).get("search") ?? "");
  if (!isSearched) throw new Error("Press Enter in the search field first, to see what matches. Nothing was changed.");
  const { episodes } = await fetchJson(`matches${tableQuery()}`);
  if (!episodes.length) throw new Error("No episode matches, so nothing was changed.");
  return { episodes, count: `${episodes.length.toLocaleString("en")} episode${episodes.length === 1 ? "" : "s"}` };
}

// The dialog opens before the matches are known, so that it gets all that the user types.
function setInMatches(key, value) {
  const dialog = byId("set-dialog");
  const heading = dialog.querySelector("h2");
  const fields = dialog.querySelector("form").elements;
  heading.textContent = "Set in all matches";
  [fields.key.defaultValue, fields.value.defaultValue] = [key, value];
  fields.old.hidden = key !== "task";
  const answer = showDialog(dialog);
  edit(async () => {
    const { episodes, count } = await findMatches().catch((error) => {
      heading.textContent = error.message;
      throw error;
    });
    heading.textContent = `Set in ${count}`;
    const typed = await answer;
    return typed && { action: "set", episodes, ...typed, old: typed.old || null };
  });
}

bind("all-good", [], () => setInMatches("verdict", "good"));
bind("all-bad", [], () => setInMatches("verdict", "bad"));
bind("all-task", [], () => setInMatches("task", ""));
bind("all-delete", [], () =>
  edit(async () => {
    const { episodes, count } = await findMatches();
    return (await askToRemove(`Delete ${count}?`, "Delete")) && { action: "delete", episodes };
  }),
);
bind("undo", ["z"], ({ shiftKey }) => edit(() => ({ action: shiftKey ? "skip" : "undo" }), addressOfUndone));
bind("dismiss", [], () => {
  tab.failures = [];
  showTab();
});
bind("tag", ["t"], async () => {
  const typed = await showDialog(byId("tag-dialog"));
  if (typed) edit(() => ({ action: "tag", ...typed }));
});

// The edits of one episode. Each waits for the keys before it, so a verdict may follow N at once.

import { askToRemove, edit, showFailure } from "./edits.js";
import { bind, byId, holdKeys, isBusy, root, tableQuery } from "./page.js";

// `getPlayer()` gives the player of the episode that is shown, and `seek(step)` stops it at a step.
export function bindCuration(getPlayer, seek) {
  if (!byId("attribute")) return; // The viewer only reads.
  const facts = () => getPlayer().facts;

  // Trims at the cursor, even if its frame has yet to come. `ends(step)` gives what to keep.
  function trim(ends) {
    const player = getPlayer();
    const { shown, wanted } = player;
    if (shown !== null) seek(wanted);
    edit(async () => {
      if (shown === null || player !== getPlayer()) return showFailure("The episode was still loading, so nothing was cut.");
      const { id, start, stop } = facts();
      const kept = { start, stop, ...ends(wanted) };
      const cut = stop - start - (kept.stop - kept.start);
      const question = `Cut off ${cut} of the ${stop - start} steps of episode ${id}?`;
      if (2 * cut > stop - start && !(await askToRemove(question, "Cut"))) return null;
      return { action: "trim", episode: id, ...ends(wanted) };
    });
  }

  async function askToDelete() {
    const episode = facts().id;
    return (await askToRemove(`Delete episode ${episode}?`, "Delete")) && { action: "delete", episode };
  }

  for (const value of ["good", "bad"]) {
    bind(value, [value[0]], () => edit(() => ({ action: "set", episode: facts().id, key: "verdict", value })));
  }
  bind("begin", ["["], () => trim((step) => ({ start: step })));
  bind("end", ["]"], () => trim((step) => ({ stop: step + 1 })));
  bind("delete", ["x", "delete"], () => {
    holdKeys(); // The dialog may open late, and the keys after X are meant for it.
    edit(askToDelete, () => facts().next ?? facts().previous ?? root + tableQuery());
  });
  bindAttributeForm(getPlayer, seek);
}

function bindAttributeForm(getPlayer, seek) {
  const form = byId("attribute");
  const { key, value } = form.elements;
  let lastSet = JSON.parse(sessionStorage.attribute ?? '["", ""]');
  let isTyped = false; // Whether the value was typed, and is not yet saved.
  let shownTask; // The task that the field was filled with. An edit replaces no other.

  // Shows the episode's value or, if it has none, the one that was last set. Typed text stays.
  // While a command runs, the field is empty, since the page may still have another episode's values.
  function fill() {
    if (isTyped) return;
    const name = isBusy() ? null : key.value.trim();
    const { texts, tasks } = byId("editable").dataset;
    shownTask = name === "task" ? JSON.parse(tasks).findLast(([first]) => first <= getPlayer().wanted)?.[1] : undefined;
    const text = shownTask ?? new Map([lastSet, ...JSON.parse(texts)]).get(name) ?? "";
    if (text === value.value) return;
    value.value = text;
    if (document.activeElement === value) value.select();
  }

  function open(name) {
    key.value = name;
    isTyped = false;
    fill();
    (name ? value : key).focus();
    value.setSelectionRange(0, value.value.length);
  }

  function send(change) {
    isTyped = false;
    edit(() => ({ ...change, episode: getPlayer().facts.id }));
  }

  key.value = lastSet[0];
  fill();
  key.oninput = fill;
  value.oninput = () => (isTyped = true);
  key.onkeydown = (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    open(key.value);
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    document.activeElement.blur(); // So that keys work as shortcuts again.
    if (!isTyped && isBusy()) return showFailure(`The value of ${key.value} was still loading, so nothing was saved.`);
    if (key.value !== "task") lastSet = [key.value.trim(), value.value];
    sessionStorage.attribute = JSON.stringify(lastSet);
    send({ action: "set", key: key.value, value: value.value, old: shownTask });
  };
  document.addEventListener("updated", fill);
  document.addEventListener("command", ({ detail }) => {
    if (detail.mayMove) isTyped = false; // Text that is typed from now on is for the next episode.
    fill();
  });
  bind("remove", [], () => send({ action: "remove", key: key.value }));
  bind("edit-task", ["e"], () => {
    seek(getPlayer().wanted); // Playing on could bring another task on screen.
    open("task");
  });
  bind(null, ["a"], () => open(key.value === "task" ? lastSet[0] : key.value)); // Only E opens the task.
}

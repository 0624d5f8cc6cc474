// The page of one episode.

import { Chart } from "./chart.js";
import { bind, byId, edit, element, enqueue, root, showDialog, showMessage, tableQuery, Unreachable, update, watch } from "./page.js";
import { Player } from "./player.js";

const latestFacts = () => JSON.parse(byId("facts").dataset.facts);
let facts = latestFacts();
const canvases = [...document.querySelectorAll(".cameras canvas")];
const boxes = [...byId("plottable").querySelectorAll("input")];
const charts = new Map();
let player = new Player(facts, show, fail);
let zoomed = null;
let addressTimer;

function show({ step, pictures, texts, values, problems }) {
  pictures.forEach((picture, camera) => {
    const canvas = canvases[camera];
    canvas.width = picture?.width ?? canvas.width; // Setting the size also clears the canvas.
    canvas.height = picture?.height ?? canvas.height;
    canvas.classList.toggle("small", canvas.width < 200);
    if (picture) canvas.getContext("2d").drawImage(picture, 0, 0);
  });
  const entries = texts.flatMap(([name, text]) => [element("dt", name), element("dd", text ?? "")]);
  byId("texts").replaceChildren(...entries);
  const byColumn = new Map(values);
  for (const [name, chart] of charts) chart.setCursor(step, byColumn.get(name));
  if (step === player.wanted) byId("cursor").value = step;
  byId("step").textContent = step;
  if (facts.fps) byId("time").textContent = `${((step - facts.start) / facts.fps).toFixed(2)} s ·`;
  if (problems.length) fail(new Error(problems[0]));
  // Browsers limit how often the address may change.
  clearTimeout(addressTimer);
  addressTimer = setTimeout(() => history.replaceState(null, "", addressOf(step)), 100);
}

function addressOf(step) {
  const address = new URL(location);
  address.searchParams.set("step", step);
  return address.href;
}

function fail(error) {
  if (error instanceof Unreachable) return showMessage(error.message, true);
  byId("problem").hidden = false;
  byId("problem").querySelector("p").textContent = error.message;
}

function seek(step) {
  player.pause();
  showPlaying();
  player.seek(step);
}

function showPlaying() {
  byId("play").firstChild.textContent = player.isPlaying ? "Pause" : "Play";
}

function zoom(range) {
  zoomed = range;
  for (const chart of charts.values()) chart.draw(shownRange());
}

function shownRange() {
  return zoomed ?? [facts.start, Math.max(facts.stop - 1, facts.start + 1)];
}

// Shows a chart for each ticked column. The step is shown first, since loading Plotly blocks the page.
async function chooseCharts(step) {
  const names = boxes.filter((box) => box.checked).map((box) => box.value);
  for (const [name, chart] of charts) {
    if (names.includes(name)) continue;
    chart.close();
    charts.delete(name);
  }
  const added = names.filter((name) => !charts.has(name));
  for (const name of added) charts.set(name, new Chart(facts.id, name, { seek, zoom, fail }));
  byId("charts").replaceChildren(...[...charts.values()].map((chart) => chart.node));
  player.setColumns(names);
  const newCharts = added.map((name) => charts.get(name));
  await player.seek(step);
  await Promise.all(newCharts.map((chart) => chart.draw(shownRange())));
}

function changeSpeed(by) {
  const select = byId("speed");
  select.selectedIndex = Math.min(Math.max(select.selectedIndex + by, 0), select.length - 1);
  player.speed = sessionStorage.speed = Number(select.value);
  select.blur();
}

bind("play", [" "], () => {
  if (player.isPlaying) player.pause();
  else player.play().then(showPlaying);
  showPlaying();
});
bind("back", ["arrowleft"], (event) => seek(player.wanted - (event.shiftKey ? 10 : 1)));
bind("forth", ["arrowright"], (event) => seek(player.wanted + (event.shiftKey ? 10 : 1)));
bind(null, ["home"], () => seek(facts.start));
bind(null, ["end"], () => seek(facts.stop - 1));
bind(null, ["+", "="], () => changeSpeed(1));
bind(null, ["-"], () => changeSpeed(-1));
for (const side of ["previous", "next"]) {
  bind(side, [side[0]], () => enqueue(() => facts[side] && update(facts[side])));
}
byId("speed").onchange = () => changeSpeed(0);
byId("cursor").oninput = ({ target }) => seek(Number(target.value));
byId("plottable").onchange = () => {
  player.pause();
  showPlaying();
  chooseCharts(player.wanted);
  sessionStorage.charts = JSON.stringify([...charts.keys()]);
};

// Sets the attribute on the episode that is shown when the edit runs, so a verdict may follow N at once.
function setAttribute(key, getValue) {
  edit(() => ({ action: "set", episode: facts.id, key, value: getValue() }));
}

// Trims at the step on the screen. `ends(step)` gives the `start` or `stop` of what to keep.
function trim(ends) {
  if (player.shown === null) return showMessage("No step is shown yet, so nothing was cut.", true);
  seek(player.shown);
  const change = { action: "trim", episode: facts.id, ...ends(player.shown) };
  edit(() => change);
}

for (const verdict of ["good", "bad"]) {
  bind(verdict, [verdict[0]], () => setAttribute("verdict", () => (byId(verdict).matches(".on") ? "" : verdict)));
}
bind("begin", ["["], () => trim((step) => ({ start: step })));
bind("end", ["]"], () => trim((step) => ({ stop: step + 1 })));
bind("delete", ["x", "delete"], async () => {
  const episode = (byId("to-delete").textContent = facts.id);
  if (!(await showDialog(byId("delete-dialog")))) return;
  const neighbour = () => facts.next ?? facts.previous ?? root + tableQuery();
  edit(() => ({ action: "delete", episode }), () => (facts.id === episode ? neighbour() : null));
});

if (byId("attribute")) {
  const { key, value } = byId("attribute").elements;
  [key.value, value.value] = JSON.parse(sessionStorage.attribute ?? '["", ""]');
  byId("attribute").onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.attribute = JSON.stringify([key.value, value.value]);
    document.activeElement.blur(); // So that keys work as shortcuts again.
    const text = value.value;
    setAttribute(key.value, () => text);
  };
  bind(null, ["a"], () => (key.value ? byId("attribute").requestSubmit() : key.focus()));
}

const remembered = JSON.parse(sessionStorage.charts ?? "null");
if (boxes.some((box) => remembered?.includes(box.value))) {
  for (const box of boxes) box.checked = remembered.includes(box.value);
}
byId("speed").value = sessionStorage.speed ?? 1;
changeSpeed(0);
const namedStep = new URLSearchParams(location.search).get("step");
const drawn = chooseCharts(Number.parseInt(namedStep) || facts.start);

function showEnds() {
  byId("cursor").min = byId("first").textContent = facts.start;
  byId("cursor").max = byId("last").textContent = facts.stop - 1;
}

// Switches to another episode. The old one's content is cleared, and its pending replies are dropped.
function changeEpisode(latest) {
  player.close();
  clearTimeout(addressTimer);
  facts = latest;
  player = new Player(facts, show, fail);
  zoomed = null;
  for (const chart of charts.values()) chart.close();
  charts.clear();
  for (const canvas of canvases) canvas.getContext("2d").reset();
  byId("texts").replaceChildren();
  byId("step").textContent = "…";
  byId("time").textContent = "";
  byId("problem").hidden = true;
  showEnds();
  showPlaying();
  changeSpeed(0);
  chooseCharts(facts.start);
}

// An episode grows while it is recorded, and shrinks when it is trimmed.
function followEpisode(latest) {
  const hasNewEnds = latest.start !== facts.start || latest.stop !== facts.stop;
  const hasShrunk = latest.start > facts.start || latest.stop < facts.stop;
  // Keep the old neighbours, even if a verdict has moved the episode in the table or out of it.
  const { previous = latest.previous, next = latest.next } = facts;
  Object.assign(facts, latest, { previous, next });
  if (!hasNewEnds) return;
  showEnds();
  zoom(hasShrunk ? null : zoomed);
  if (hasShrunk || !player.isPlaying) seek(player.wanted);
}

watch(drawn, () => {
  const latest = latestFacts();
  if (String(latest.columns) !== String(facts.columns)) location.reload();
  else if (latest.id !== facts.id) changeEpisode(latest);
  else followEpisode(latest);
});

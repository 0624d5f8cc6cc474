// The page of one episode.

import { Chart, Comparison } from "./chart.js";
import { bindCuration } from "./curate.js";
import { bind, byId, element, enqueue, showMessage, Unreachable, update, watch } from "./page.js";
import { Player } from "./player.js";

const latestFacts = () => JSON.parse(byId("facts").dataset.facts);
let facts = latestFacts();
const canvases = [...document.querySelectorAll(".cameras canvas")];
const boxes = [...byId("plottable").querySelectorAll("input")];
const charts = new Map();
let player = new Player(facts, show, fail);
let zoomed = null;
let comparison = null;
let addressTimer = null;
const chartActions = { seek, zoom, compare, bookmark, fail };
const allCharts = () => [...charts.values(), comparison].filter(Boolean);

function show({ step, frames, pictures, texts, values, problems, absent }) {
  pictures.forEach((picture, camera) => {
    const canvas = canvases[camera];
    canvas.width = picture?.width ?? canvas.width; // Setting the size also clears the canvas.
    canvas.height = picture?.height ?? canvas.height;
    canvas.classList.toggle("small", canvas.width < 200);
    canvas.parentNode.classList.toggle("absent", absent.includes(frames[camera][0]));
    if (picture) canvas.getContext("2d").drawImage(picture, 0, 0);
  });
  const entries = texts.flatMap(([name, text]) => [element("dt", name), absent.includes(name) ? element("dd", "absent", "quiet") : element("dd", text ?? "")]);
  byId("texts").replaceChildren(...entries);
  for (const chart of allCharts()) chart.setCursor({ step, values: new Map(values), absent });
  if (step === player.wanted) byId("cursor").value = step;
  byId("step").textContent = step;
  if (facts.fps) byId("time").textContent = `${((step - facts.start) / facts.fps).toFixed(2)} s ·`;
  if (problems.length) fail(new Error(problems[0]));
  addressTimer ??= setTimeout(showAddress, 350); // Browsers limit how often the address may change.
}

function showAddress() {
  addressTimer = null;
  if (player.shown === null) return;
  const address = new URL(location);
  address.searchParams.set("step", player.shown);
  history.replaceState(null, "", address);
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

function play() {
  player.play().then(showPlaying);
  showPlaying();
}

// A function that puts the player back as it is now.
function bookmark() {
  const { wanted, isPlaying } = player;
  return () => {
    seek(wanted);
    if (isPlaying) play();
  };
}

function showPlaying() {
  byId("play").firstChild.textContent = player.isPlaying ? "Pause" : "Play";
}

function zoom(range) {
  zoomed = range;
  for (const chart of allCharts()) chart.draw(shownRange());
}

// Overlays the line `{ column, line }` and its matches in the other charts. Null ends the comparison.
function compare(chosen) {
  sessionStorage.compared = JSON.stringify(chosen);
  replaceComparison();
  if (!player.isPlaying) player.seek(player.wanted); // Gives the new chart its cursor.
  comparison?.draw(shownRange()).then(() => byId("comparison").scrollIntoView({ block: "nearest" }));
}

function replaceComparison() {
  const chosen = JSON.parse(sessionStorage.compared ?? "null");
  comparison?.close();
  comparison = charts.has(chosen?.column) ? new Comparison(facts.id, chosen, [...charts.keys()], chartActions) : null;
  byId("comparison").replaceChildren(comparison?.node ?? "");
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
  for (const name of added) charts.set(name, new Chart(facts.id, name, chartActions));
  byId("charts").replaceChildren(...[...charts.values()].map((chart) => chart.node));
  player.setColumns(names);
  replaceComparison();
  const newCharts = allCharts().filter((chart) => chart === comparison || added.includes(chart.name));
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
  if (!player.isPlaying) return play();
  player.pause();
  showPlaying();
});
bind("back", ["arrowleft"], (event) => seek(player.wanted - (event.shiftKey ? 10 : 1)));
bind("forth", ["arrowright"], (event) => seek(player.wanted + (event.shiftKey ? 10 : 1)));
bind(null, ["home"], () => seek(facts.start));
bind(null, ["end"], () => seek(facts.stop - 1));
bind(null, ["+", "="], () => changeSpeed(1));
bind(null, ["-"], () => changeSpeed(-1));
for (const side of ["previous", "next"]) {
  bind(side, [side[0]], () => enqueue(() => facts[side] && update(facts[side]), true));
}
byId("speed").onchange = () => changeSpeed(0);
byId("cursor").oninput = ({ target }) => seek(Number(target.value));
byId("plottable").onchange = ({ target }) => {
  if (!target.matches(":focus-visible")) target.blur(); // After a mouse click, the space bar plays.
  player.pause();
  showPlaying();
  chooseCharts(player.wanted);
  sessionStorage.charts = JSON.stringify([...charts.keys()]);
};

bindCuration(() => player, seek);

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
  const hasNewValues = String(latest.revisions) !== String(facts.revisions);
  const hasNewEnds = latest.start !== facts.start || latest.stop !== facts.stop;
  const hasShrunk = latest.start > facts.start || latest.stop < facts.stop;
  // Keep the old neighbours, even if a verdict has moved the episode in the table or out of it.
  // Once episodes are deleted, the old neighbours may be among them.
  const { previous = latest.previous, next = latest.next } = latest.removed === facts.removed ? facts : latest;
  Object.assign(facts, latest, { previous, next });
  if (hasNewValues) player.setColumns(player.columns); // This empties the cache of steps.
  else if (!hasNewEnds) return;
  showEnds();
  zoom(hasShrunk ? null : zoomed);
  if (hasShrunk || !player.isPlaying) seek(player.wanted);
}

// Loads again what a network cut has left out.
document.addEventListener("reconnected", () => {
  for (const chart of allCharts()) chart.draw(shownRange());
  if (!player.isPlaying) seek(player.wanted);
});

watch(drawn, () => {
  const latest = latestFacts();
  if (String(latest.columns) !== String(facts.columns)) location.reload();
  else if (latest.id !== facts.id) changeEpisode(latest);
  else followEpisode(latest);
});

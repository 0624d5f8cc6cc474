// The page of the whole store.

import { byId, chartStyle, enqueue, fetchJson, plotly, request, root, showMessage, update, watch } from "./page.js";
import { patch } from "./patch.js";

async function drawHistograms() {
  const histograms = JSON.parse(byId("episodes").dataset.histograms);
  // Lay out all the cards first, or the first chart would be drawn too wide.
  for (const label of ["length", "total_reward"]) byId(`histogram-${label}`).hidden = !histograms[label]?.counts.length;
  for (const [label, bins] of Object.entries(histograms)) {
    const card = byId(`histogram-${label}`);
    if (card.hidden) continue;
    const [width] = bins.width;
    const bars = { type: "bar", x: bins.middles, y: bins.counts, width: 0.9 * width, marker: { color: "#2f6fb5" } };
    const layout = {
      ...chartStyle,
      height: 96,
      margin: { l: 40, r: 8, t: 4, b: 20 },
      xaxis: {
        range: [bins.middles[0] - 2 * width, bins.middles.at(-1) + 2 * width],
        dtick: width === 1 && bins.counts.length < 4 ? 1 : undefined, // No half steps.
      },
      yaxis: { nticks: 3, dtick: Math.max(...bins.counts) < 3 ? 1 : undefined },
    };
    (await plotly()).react(card.lastChild, [bars], layout, { staticPlot: true, responsive: true });
  }
}

let sizedState = null; // The state whose sizes are shown.
let isSizing = false;

// Loads the columns' sizes if they are in view and out of date.
async function showSizes() {
  const { state } = byId("column-names").dataset;
  if (!byId("columns").open || isSizing || state === sizedState) return;
  const shown = byId("columns").lastElementChild;
  const fresh = shown.cloneNode();
  isSizing = true;
  try {
    const reply = await request(`${root}columns`);
    if (reply.ok) fresh.innerHTML = reply.text; // The server has escaped it.
    else fresh.textContent = JSON.parse(reply.text).error;
    sizedState = state;
  } catch (error) {
    fresh.textContent = error.message;
  }
  isSizing = false;
  patch(shown, fresh);
  if (sizedState === state) showSizes(); // The store may have changed meanwhile.
}

function redraw() {
  showSizes();
  return drawHistograms().catch((error) => showMessage(error.message, true));
}

byId("columns").addEventListener("toggle", showSizes);

document.addEventListener("reconnected", () => {
  redraw();
  for (const image of document.querySelectorAll(".thumbnail img")) {
    image.classList.remove("lost");
    if (!image.naturalWidth) image.setAttribute("src", image.getAttribute("src"));
  }
});

document.addEventListener("click", ({ target }) => {
  if (target.id === "check") enqueue(() => fetchJson("check", {}).then(() => update()));
  const row = target.closest(".episodes tbody tr");
  const isSelecting = getSelection().toString() !== "";
  if (row && !target.closest("a") && !isSelecting) row.querySelector("a").click();
});

// A damaged episode has no thumbnail. Errors do not bubble, so this listens in the capture phase.
document.addEventListener("error", ({ target }) => target.classList.add("lost"), true);

watch(redraw(), (page) => {
  const wasEmpty = byId("search").hidden;
  if (page.getElementById("search").hidden !== wasEmpty) location.reload();
  else redraw();
});

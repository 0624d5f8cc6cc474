// One column's curves, with a cursor. Names are inserted as text and never passed to Plotly, which
// would read them as HTML.

import { chartStyle, element, fetchJson, plotly } from "./page.js";

const COLOURS = ["#2f6fb5", "#e07b26", "#2f9461", "#cf3f4b", "#8659c2", "#8a6444", "#d65fae", "#6b7480", "#9a9a16", "#17a3b8"];
const MARGIN = { l: 48, r: 10, t: 4, b: 20 };

export class Chart {
  #hidden = new Set();
  #request = 0;
  #isClosed = false;
  #step = null;
  #values = [];

  // `page` has `seek(step)`, `zoom(range)` and `fail(error)`.
  constructor(episode, name, page) {
    Object.assign(this, { episode, name, page });
    this.node = element("div", "", "chart");
    this.note = element("span", "", "quiet");
    this.plot = element("div", "", "plot");
    this.cursor = element("div", "", "cursor");
    this.legend = element("div", "", "legend");
    const title = element("h2", `${name} `);
    const frame = element("div", "", "frame");
    title.append(this.note);
    frame.append(this.plot, this.cursor);
    this.node.append(title, frame, this.legend);
    frame.addEventListener("pointerdown", (down) => {
      const onRelease = (up) => {
        const isClick = Math.abs(up.clientX - down.clientX) < 4;
        if (isClick && this.range) page.seek(this.#stepAt(up.clientX));
      };
      document.addEventListener("pointerup", onRelease, { once: true });
    });
  }

  // Plotly keeps a chart and its window listeners alive until the chart is purged.
  close() {
    this.#isClosed = true;
    this.library?.purge(this.plot);
  }

  async draw(range) {
    if (this.#isClosed) return;
    const request = (this.#request += 1);
    const span = { column: this.name, start: Math.floor(range[0]), stop: Math.ceil(range[1]) + 1 };
    try {
      const address = `episode/${this.episode}/curves?${new URLSearchParams(span)}`;
      const [curves, library] = await Promise.all([fetchJson(address), plotly()]);
      if (request !== this.#request || this.#isClosed) return;
      Object.assign(this, { curves, library, range });
      this.#drawLegend();
      await this.#plot();
      this.setCursor(this.#step, this.#values);
    } catch (error) {
      if (this.#isClosed) return;
      this.note.textContent = "cannot be read";
      this.page.fail(error);
    }
  }

  // Puts the cursor at a step, and that step's values beside the names.
  setCursor(step, values) {
    [this.#step, this.#values] = [step, values ?? []];
    if (!this.range || step === null) return;
    const share = (step - this.range[0]) / (this.range[1] - this.range[0]);
    this.cursor.style.display = share < 0 || share > 1 ? "none" : "block";
    this.cursor.style.left = `calc(${MARGIN.l}px + ${share} * (100% - ${MARGIN.l + MARGIN.r}px))`;
    this.legend.querySelectorAll("b").forEach((value, line) => (value.textContent = this.#values[line] ?? ""));
  }

  #stepAt(x) {
    const { left, width } = this.plot.getBoundingClientRect();
    const share = (x - left - MARGIN.l) / (width - MARGIN.l - MARGIN.r);
    return Math.round(this.range[0] + share * (this.range[1] - this.range[0]));
  }

  #drawLegend() {
    const { labels, stride, elements } = this.curves;
    const notes = [];
    if (stride > 1) notes.push(`one step in ${stride}; zoom in for all`);
    if (elements > labels.length) notes.push(`the first ${labels.length} of ${elements} elements`);
    this.note.textContent = notes.join("; ");
    const entries = labels.map((label, line) => {
      const entry = element("button", "", this.#hidden.has(line) ? "off" : "");
      entry.append(element("span", label), element("b"));
      entry.style.borderColor = COLOURS[line % COLOURS.length];
      entry.onclick = () => {
        if (entry.classList.toggle("off")) this.#hidden.add(line);
        else this.#hidden.delete(line);
        entry.blur();
        this.#plot();
      };
      return entry;
    });
    this.legend.classList.toggle("short", labels.every((label) => label.length < 7));
    this.legend.replaceChildren(...entries);
  }

  async #plot() {
    const { steps, lines } = this.curves;
    const traces = lines.map((y, line) => ({
      x: steps,
      y,
      mode: steps.length < 40 ? "lines+markers" : "lines",
      visible: !this.#hidden.has(line),
      marker: { size: 4 },
      line: { color: COLOURS[line % COLOURS.length], width: 1.3 },
    }));
    const layout = {
      ...chartStyle,
      height: 130,
      margin: { ...MARGIN, autoexpand: false },
      xaxis: { range: [...this.range], zeroline: false, tickformat: ",d" },
      yaxis: { fixedrange: true, zeroline: false, nticks: 5 },
    };
    const isNew = !this.plot.on;
    await this.library.react(this.plot, traces, layout, { displayModeBar: false, responsive: true, doubleClick: false, showTips: false });
    if (!isNew || this.#isClosed) return;
    this.plot.on("plotly_relayout", (change) => {
      if ("xaxis.range[0]" in change) this.page.zoom([change["xaxis.range[0]"], change["xaxis.range[1]"]]);
    });
    this.plot.on("plotly_doubleclick", () => this.page.zoom(null));
  }
}

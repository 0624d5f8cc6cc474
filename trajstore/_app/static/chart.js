// Curves with a cursor. Names are inserted as text and never passed to Plotly, which
// would read them as HTML.

import { chartStyle, element, fetchJson, plotly } from "./page.js";

const COLOURS = ["#2f6fb5", "#e07b26", "#2f9461", "#cf3f4b", "#8659c2", "#8a6444", "#d65fae", "#6b7480", "#9a9a16", "#17a3b8"];
const MARGIN = { l: 56, r: 10, t: 4, b: 20 };
const hiddenLines = new Set(); // Shared by all charts, so that lines stay hidden in the next episode.

// The lines of one column.
export class Chart {
  #request = 0;
  #isClosed = false;
  #shown = null;
  #left = MARGIN.l; // The left margin, which grows to fit the axis labels.

  // `page` has `seek(step)`, `zoom(range)`, `compare(line)`, `bookmark()` and `fail(error)`.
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
    frame.addEventListener("mousedown", (down) => this.#press(down), true);
  }

  // A click seeks. A double click zooms out, and takes back the seek of its first click.
  #press(down) {
    if (down.button !== 0 || !this.range) return;
    if (down.detail === 1) this.restorePlayer = this.page.bookmark();
    const release = (up) => {
      if (Math.abs(up.clientX - down.clientX) >= 4) return; // Plotly zooms in on a drag.
      if (down.detail === 1) return this.page.seek(this.#stepAt(up.clientX));
      this.restorePlayer?.();
      this.page.zoom(null);
    };
    document.addEventListener("mouseup", release, { once: true });
  }

  // Plotly keeps a chart and its window listeners alive until the chart is purged.
  close() {
    this.#isClosed = true;
    this.library?.purge(this.plot);
  }

  async draw(range) {
    if (this.#isClosed) return;
    const request = (this.#request += 1);
    try {
      const [{ lines, note }, library] = await Promise.all([this.load(range), plotly()]);
      if (request !== this.#request || this.#isClosed) return;
      Object.assign(this, { lines, library, range });
      this.note.textContent = note;
      this.#drawLegend();
      await this.#plot();
    } catch (error) {
      if (this.#isClosed) return;
      this.note.textContent = "cannot be read";
      this.page.fail(error);
    }
  }

  // The lines to draw, and a note on what they leave out.
  async load(range, column = this.name) {
    const span = { column, start: Math.floor(range[0]), stop: Math.ceil(range[1]) + 1 };
    const { steps, lines, labels, stride, elements, problem } = await fetchJson(`episode/${this.episode}/curves?${new URLSearchParams(span)}`);
    if (problem) this.page.fail(new Error(problem));
    const notes = [];
    if (stride > 1) notes.push(`one step in ${stride}; zoom in for all`);
    if (elements > labels.length) notes.push(`the first ${labels.length} of ${elements} elements`);
    return { lines: lines.map((y, line) => ({ column, line, elements, label: labels[line], x: steps, y })), note: notes.join("; ") };
  }

  #keyOf({ column, line }) {
    return JSON.stringify([this.name, column, line]);
  }

  // Puts the cursor at the shown step, and that step's values beside the names.
  setCursor(shown) {
    this.#shown = shown;
    if (!this.range || !shown) return;
    const share = (shown.step - this.range[0]) / (this.range[1] - this.range[0]);
    this.cursor.style.display = share < 0 || share > 1 ? "none" : "block";
    this.cursor.style.left = `calc(${this.#left}px + ${share} * (100% - ${this.#left + MARGIN.r}px))`;
    this.legend.querySelectorAll("b").forEach((value, position) => {
      const { column, line } = this.lines[position];
      value.textContent = shown.absent.includes(column) ? "absent" : (shown.values.get(column)?.[line] ?? "");
    });
  }

  #stepAt(x) {
    const { left, width } = this.plot.getBoundingClientRect();
    const share = (x - left - this.#left) / (width - this.#left - MARGIN.r);
    return Math.round(this.range[0] + share * (this.range[1] - this.range[0]));
  }

  #drawLegend() {
    const entries = this.lines.map((line, position) => {
      const key = this.#keyOf(line);
      const entry = element("button", "", hiddenLines.has(key) ? "off" : "");
      entry.append(element("span", line.label), element("b"));
      entry.title = line.label;
      entry.style.borderColor = COLOURS[position % COLOURS.length];
      entry.onclick = (click) => {
        if (click.detail) entry.blur(); // After a mouse click, the space bar plays.
        if (!click.shiftKey && !hiddenLines.has(key)) return this.page.compare({ column: line.column, line: line.line });
        if (entry.classList.toggle("off")) hiddenLines.add(key);
        else hiddenLines.delete(key);
        this.#plot();
      };
      return entry;
    });
    this.legend.classList.toggle("short", this.lines.every(({ label }) => label.length < 7));
    this.legend.replaceChildren(...entries);
  }

  async #plot() {
    // No line reaches a point between two gaps.
    const isAlone = (value, at, y) => value !== null && (y[at - 1] ?? y[at + 1] ?? null) === null;
    const traces = this.lines.map(({ x, y }, position) => ({
      x,
      y,
      mode: x.length < 40 || y.some(isAlone) ? "lines+markers" : "lines",
      visible: !hiddenLines.has(this.#keyOf(this.lines[position])),
      marker: { size: 4 },
      line: { color: COLOURS[position % COLOURS.length], width: 1.3 },
    }));
    const values = traces.flatMap(({ y, visible }) => (visible ? y : [])).filter((value) => value !== null);
    const hasFewLevels = values.every((value) => Number.isInteger(value) && Math.abs(value - values[0]) < 4 && Math.abs(value) < 1e9);
    const hasFewSteps = this.range[1] - this.range[0] < 10;
    const layout = {
      ...chartStyle,
      height: 130,
      margin: { ...MARGIN },
      xaxis: { range: [...this.range], zeroline: false, tickformat: ",d", dtick: hasFewSteps ? 1 : undefined },
      yaxis: {
        fixedrange: true,
        zeroline: false,
        nticks: 5,
        dtick: hasFewLevels ? 1 : undefined,
        automargin: "left",
        exponentformat: "e",
        minexponent: 12,
      },
    };
    const isNew = !this.plot.on;
    await this.library.react(this.plot, traces, layout, { displayModeBar: false, responsive: true, doubleClick: false, showTips: false });
    if (this.#isClosed) return;
    this.#left = Number(this.plot.querySelector(".nsewdrag").getAttribute("x"));
    this.setCursor(this.#shown);
    if (!isNew) return;
    this.plot.on("plotly_relayout", (change) => {
      if ("xaxis.range[0]" in change) this.page.zoom([change["xaxis.range[0]"], change["xaxis.range[1]"]]);
    });
  }
}

// One chosen line, such as a joint's action, overlaid with its match in each of the other `columns`.
export class Comparison extends Chart {
  constructor(episode, chosen, columns, page) {
    super(episode, "Compared", page);
    Object.assign(this, { chosen, columns });
    const close = element("button", "Close");
    close.onclick = () => page.compare(null);
    this.note.after(close);
  }

  async load(range) {
    const loaded = await Promise.all(this.columns.map((column) => super.load(range, column)));
    const { lines, note } = loaded[this.columns.indexOf(this.chosen.column)];
    const chosen = lines[this.chosen.line] ?? lines[0]; // The choice may be older than the column's shape.
    const matches = loaded.flatMap((other) => matchOf(chosen, other.lines) ?? []);
    return { lines: matches.map((line) => ({ ...line, label: `${line.column} ${line.label}` })), note };
  }
}

// The line of the same name, or else the one at the same position in a column of the same size.
function matchOf(chosen, lines) {
  const atPosition = lines[chosen.line];
  const namesake = [atPosition, ...lines].find((line) => line?.label === chosen.label);
  return namesake ?? (atPosition?.elements === chosen.elements ? atPosition : null);
}

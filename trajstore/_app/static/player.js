// Plays and seeks in an episode. The cursor moves only once all the data of a step has arrived, so
// the frames, texts and numbers on the screen always belong to one step.

import { fetchJson } from "./page.js";

const STEPS_PER_REQUEST = 8;
const CACHED_STEPS = 96;
const DEFAULT_FPS = 30;
const MAX_SHOWN_FPS = 30;

export class Player {
  speed = 1;
  isPlaying = false;
  columns = [];
  #steps = new Map(); // A promise of each cached step's data, the oldest first.
  #isSeeking = false;
  #run = 0; // Rises at each play and pause, which ends the loop of an earlier `play`.

  constructor(facts, show, fail) {
    Object.assign(this, { facts, show, fail });
    this.wanted = facts.start;
    this.shown = null;
  }

  // Shows a step. Of the seeks made while a step is loading, only the last is carried out.
  async seek(step) {
    this.wanted = Math.min(Math.max(step, this.facts.start), this.facts.stop - 1);
    if (this.#isSeeking) return;
    this.#isSeeking = true;
    try {
      let step;
      while (step !== this.wanted) {
        step = this.wanted;
        this.#fetch([step]);
        this.#display(await this.#steps.get(step));
      }
    } catch (error) {
      this.fail(error);
    }
    this.#isSeeking = false;
  }

  setColumns(columns) {
    this.columns = columns;
    this.#steps.clear();
  }

  pause() {
    this.isPlaying = false;
    this.#run += 1;
  }

  // Stops the player. Replies that arrive later are ignored.
  close() {
    this.pause();
    this.show = this.fail = () => {};
  }

  // Plays until paused or at the end. Skips steps at high speeds, and waits for a slow server.
  async play() {
    const run = (this.#run += 1);
    this.isPlaying = true;
    let step = this.wanted < this.facts.stop - 1 ? this.wanted : this.facts.start;
    let due = performance.now();
    try {
      while (run === this.#run) {
        const rate = (this.facts.fps ?? DEFAULT_FPS) * this.speed;
        const stride = Math.ceil(rate / MAX_SHOWN_FPS - 0.01) || 1;
        this.#fetchAhead(step, stride);
        this.#fetch([step]); // Fetching ahead may have evicted this step.
        const arrived = await this.#steps.get(step);
        await new Promise((resolve) => setTimeout(resolve, due - performance.now()));
        if (run !== this.#run) return;
        this.wanted = step;
        this.#display(arrived);
        if (step >= this.facts.stop - 1) break;
        step = Math.min(step + stride, this.facts.stop - 1);
        due = Math.max(due, performance.now() - 100) + (1000 * stride) / rate;
      }
    } catch (error) {
      if (run === this.#run) this.fail(error);
    }
    if (run === this.#run) this.pause();
  }

  #display(arrived) {
    this.shown = arrived.step;
    this.show(arrived);
  }

  #fetchAhead(step, stride) {
    const ahead = Array.from({ length: 3 * STEPS_PER_REQUEST }, (_, k) => Math.min(step + k * stride, this.facts.stop - 1));
    const missing = [...new Set(ahead)].filter((coming) => !this.#steps.has(coming));
    const isDue = missing.length >= STEPS_PER_REQUEST || ahead.slice(0, STEPS_PER_REQUEST).includes(missing[0]);
    if (isDue) this.#fetch(missing.slice(0, STEPS_PER_REQUEST));
  }

  #fetch(steps) {
    for (const old of [...this.#steps.keys()].slice(0, -CACHED_STEPS)) this.#steps.delete(old);
    const missing = steps.filter((step) => !this.#steps.has(step));
    if (!missing.length) return;
    const pairs = [...missing.map((step) => ["step", step]), ...this.columns.map((name) => ["column", name])];
    const reply = fetchJson(`episode/${this.facts.id}/steps?${new URLSearchParams(pairs)}`);
    missing.forEach((step, position) => {
      const arriving = reply.then((answer) => withPictures(answer.steps[position]));
      arriving.catch(() => this.#steps.delete(step));
      this.#steps.set(step, arriving);
    });
  }
}

async function withPictures(step) {
  const decode = async ([, address]) => {
    if (address === null) return null;
    const picture = Object.assign(new Image(), { src: address });
    await picture.decode();
    return picture;
  };
  return { ...step, pictures: await Promise.all(step.frames.map(decode)) };
}

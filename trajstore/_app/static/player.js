// Moves through an episode. The cursor moves only once all of its step has come, so that the
// frames, the texts and the numbers on the screen are always those of one step.

import { ask } from "./page.js";

const AT_ONCE = 8;
const KEPT = 96;
const USUAL_FPS = 30;
const MOST_FRAMES_A_SECOND = 30;

export class Player {
  speed = 1;
  isPlaying = false;
  columns = [];
  #steps = new Map(); // Promises, the oldest first.
  #isSeeking = false;
  #run = 0;

  constructor(facts, show, fail) {
    Object.assign(this, { facts, show, fail });
    this.wanted = facts.start;
    this.shown = null;
  }

  // While a step is on its way, only the latest wish is kept.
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

  // What is still on its way is dropped.
  close() {
    this.pause();
    this.show = this.fail = () => {};
  }

  // Resolves when it stops. It leaves out steps at high speeds, and waits if the server is slower.
  async play() {
    const run = (this.#run += 1);
    this.isPlaying = true;
    let step = this.wanted < this.facts.stop - 1 ? this.wanted : this.facts.start;
    let due = performance.now();
    try {
      while (run === this.#run) {
        const rate = (this.facts.fps ?? USUAL_FPS) * this.speed;
        const stride = Math.ceil(rate / MOST_FRAMES_A_SECOND - 0.01) || 1;
        this.#fetchAhead(step, stride);
        this.#fetch([step]); // Fetching ahead may have pushed it out.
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
    const ahead = Array.from({ length: 3 * AT_ONCE }, (_, k) => Math.min(step + k * stride, this.facts.stop - 1));
    const missing = [...new Set(ahead)].filter((coming) => !this.#steps.has(coming));
    const isDue = missing.length >= AT_ONCE || ahead.slice(0, AT_ONCE).includes(missing[0]);
    if (isDue) this.#fetch(missing.slice(0, AT_ONCE));
  }

  #fetch(steps) {
    for (const old of [...this.#steps.keys()].slice(0, -KEPT)) this.#steps.delete(old);
    const missing = steps.filter((step) => !this.#steps.has(step));
    if (!missing.length) return;
    const pairs = [...missing.map((step) => ["step", step]), ...this.columns.map((name) => ["column", name])];
    const reply = ask(`episode/${this.facts.id}/steps?${new URLSearchParams(pairs)}`);
    missing.forEach((step, position) => {
      const arriving = reply.then((answer) => withPictures(answer.steps[position]));
      arriving.catch(() => this.#steps.delete(step));
      this.#steps.set(step, arriving);
    });
  }
}

async function withPictures(step) {
  const decoded = async ([, address]) => {
    if (address === null) return null;
    const picture = Object.assign(new Image(), { src: address });
    await picture.decode();
    return picture;
  };
  return { ...step, pictures: await Promise.all(step.frames.map(decoded)) };
}

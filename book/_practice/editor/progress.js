// One exercise's draft and attempts, and what follows from them.

import { storage } from "../../mha_book/figures/storage.js";
import { clock, counted } from "./dom.js";

const LONGEST_PAUSE = 180; // seconds; the rest of a longer one was a break

export class Draft {
  lastActive = null;

  constructor(name, template) {
    this.key = `draft.${name}`;
    this.blank = { text: template, seconds: 0, helped: false, passed: false };
  }

  get now() {
    return storage.read(this.key) ?? { ...this.blank, earlier: [] };
  }

  change(fields) {
    storage.write(this.key, { ...this.now, ...fields });
  }

  /** Store the text, and count the time since the last keystroke or check. */
  work(text) {
    const { now } = this;
    // Undoing a reset brings back that draft's clock too.
    if (now.text === this.blank.text && text === now.earlier.at(-1)?.text) return this.restore(now.earlier.length - 1);
    const time = performance.now();
    const pause = (time - (this.lastActive ?? time)) / 1000;
    this.lastActive = time;
    this.change({ text, seconds: now.seconds + Math.min(pause, LONGEST_PAUSE) });
  }

  reset() {
    this.replaceWith(this.blank, this.now.earlier);
  }

  restore(index) {
    const { earlier } = this.now;
    this.replaceWith(earlier[index], earlier.filter((_, i) => i !== index));
  }

  /** What is replaced joins the earlier drafts, so nothing is ever lost. */
  replaceWith(draft, earlier) {
    const { text, seconds, helped, passed } = this.now;
    const keep = text !== this.blank.text && text !== draft.text;
    const rest = earlier.filter((other) => other.text !== text);
    this.lastActive = null;
    this.change({ ...draft, earlier: keep ? [...rest, { text, seconds, helped, passed }] : rest });
  }
}

const attemptsAt = (name) => storage.read(`attempts.${name}`)?.list ?? [];

export function addAttempt(name, attempt) {
  storage.write(`attempts.${name}`, { list: [...attemptsAt(name), { at: Date.now(), ...attempt }] });
}

/** { solved, text }, as in "Solved · best 4:12 · 3 attempts". */
export function standing(name) {
  const attempts = attemptsAt(name);
  const passes = attempts.filter((attempt) => attempt.status === "passed");
  const times = passes.map((pass) => pass.seconds).filter((seconds) => seconds !== null);
  const parts = [
    passes.length && (passes.every((pass) => pass.helped) ? "Solved with the solution" : "Solved"),
    times.length && `best ${clock(Math.min(...times))}`,
    attempts.length && counted(attempts.length, "attempt"),
  ];
  return { solved: passes.length > 0, text: parts.filter(Boolean).join(" · ") };
}

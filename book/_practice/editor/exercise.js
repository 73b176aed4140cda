// An exercise's editor, with its reset, its clock and its record.

import { storage } from "../../mha_book/figures/storage.js";
import { clock, partsOf } from "./dom.js";
import { Editor } from "./editor.js";
import { addAttempt, Draft, standing } from "./progress.js";

export const COUNTED = ["passed", "failed", "undecided", "error"];

export function mountExercise(root) {
  const { exercise } = root.dataset;
  const parts = partsOf(root);
  const template = parts.code.defaultValue;
  const draft = new Draft(exercise, template);

  const editor = new Editor(root, draft, () => ({ exercise, template }), ({ status }, _, source) => {
    if (!COUNTED.includes(status)) return;
    // Time spent typing on while Python loads still counts, but a reset ends the draft.
    const wasReset = draft.now.text === template && source !== template;
    if (!wasReset) draft.work(draft.now.text);
    const { seconds, helped, passed } = draft.now;
    const first = status === "passed" && !passed && !wasReset;
    addAttempt(exercise, { status, helped, seconds: first && !helped ? Math.max(1, Math.round(seconds)) : null });
    if (!first) return;
    draft.change({ passed: true });
    return helped
      ? "You had opened the solution, so no time is kept. Reset, and write it from memory."
      : `That took ${clock(Math.max(1, seconds))}. Reset to try for a better time.`;
  });

  let justReset = false;
  const canUndo = () => justReset && draft.now.text === template && draft.now.earlier.length > 0;
  parts.reset.onclick = () => {
    if (canUndo()) draft.restore(draft.now.earlier.length - 1);
    else {
      justReset = draft.now.text !== template;
      for (const fold of parts.help.children) fold.open = false;
      draft.reset();
    }
    editor.clear();
  };
  parts.solution.addEventListener("toggle", () => parts.solution.open && draft.change({ helped: true }));

  storage.watch(() => {
    parts.reset.textContent = canUndo() ? "Undo reset" : "Reset";
    // On the practice page, the record is in the summary of the fold around the editor.
    const { solved, text } = standing(exercise);
    for (const label of document.querySelectorAll(`[data-standing="${exercise}"]`)) {
      label.textContent = text;
      label.toggleAttribute("data-solved", solved);
    }
  });
}

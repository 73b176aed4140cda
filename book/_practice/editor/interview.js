// The mock interview: the whiteboard's turns against the clock, in one file that grows.
// The clock is the time of day, so an interview goes on through a reload.

import { storage } from "../../mha_book/figures/storage.js";
import { clock, html, partsOf } from "./dom.js";
import { Editor } from "./editor.js";
import { COUNTED } from "./exercise.js";
import { addAttempt, Draft } from "./progress.js";

const KEY = "interviews.mock";

export function mountInterview(root) {
  const parts = partsOf(root);
  const turns = [...parts.turns.children].map((node) => ({ node, ...node.dataset, minutes: Number(node.dataset.minutes) }));
  const allowed = 60 * turns.reduce((sum, turn) => sum + turn.minutes, 0);
  const draft = new Draft("interview", parts.code.defaultValue);

  const all = () => storage.read(KEY)?.list ?? [];
  const current = () => [all().at(-1)].find((run) => run && !run.over && run.turns.length < turns.length);
  const turnNow = () => turns[current()?.turns.length];

  const task = () => turnNow()?.exercise && { exercise: turnNow().exercise, template: turnNow().template };
  const editor = new Editor(parts.editor, draft, task, ({ status }, { exercise }, source) => {
    if (COUNTED.includes(status)) addAttempt(exercise, { status, helped: false, seconds: null });
    if (status !== "passed" || exercise !== turnNow()?.exercise) return;
    if ("needsAssert" in turnNow() && !/^[^#\n]*\bassert/m.test(source)) {
      return "The function is right, but this turn asks for a test, and the file has no assert yet.";
    }
    draft.change({ passed: true }); // outlives a reload, until the next turn
  });

  function endTurn(over) {
    const run = current();
    const { passed } = draft.now;
    const done = [...run.turns, { ended: Date.now(), passed }];
    const next = over ? undefined : turns[done.length];
    storage.write(KEY, { list: [...all().slice(0, -1), { ...run, turns: done, over: !next }] });
    const { text } = draft.now;
    const stub = next?.exercise && !text.includes(`def ${next.exercise}(`) && next.template.slice(next.template.indexOf("def "));
    draft.change({ passed: false, text: stub ? `${text.trimEnd()}\n\n\n${stub}` : text });
    editor.clear();
    if (next) editor.code.focusEnd();
    else parts.start.focus({ preventScroll: true });
    root.scrollIntoView();
  }

  parts.start.onclick = () => {
    draft.reset();
    editor.clear();
    storage.write(KEY, { list: [...all(), { at: Date.now(), turns: [], over: false }] });
    parts.next.focus({ preventScroll: true });
    root.scrollIntoView();
  };
  // The second click of a double click would skip a turn.
  parts.next.onclick = (event) => event.detail < 2 && endTurn(false);
  parts.end.onclick = (event) => event.detail < 2 && endTurn(true);

  function tick() {
    const run = current();
    if (!run) return;
    const since = (time) => Math.max(0, Date.now() - time) / 1000;
    const left = allowed - since(run.at);
    const [used, planned] = [since(run.turns.at(-1)?.ended ?? run.at), 60 * turnNow().minutes];
    parts.clock.textContent = left >= 0 ? `${clock(left)} left` : `Time is up: ${clock(-left)} over`;
    parts.pace.textContent = `Turn ${run.turns.length + 1} of ${turns.length}: ${clock(used)} of ${clock(planned)}`;
    parts.clock.classList.toggle("mha-late", left < 0);
    parts.pace.classList.toggle("mha-late", used > planned);
  }

  const secondsOf = (run) => ((run.turns.at(-1)?.ended ?? run.at) - run.at) / 1000;
  const graded = turns.filter((turn) => turn.exercise).length;
  const passesOf = (run) => run.turns.filter((turn) => turn.passed).length;

  function drawResults() {
    const runs = all().filter((run) => run.over);
    const last = runs.at(-1);
    parts.results.hidden = !last || Boolean(current());
    if (parts.results.hidden) return;
    const best = Math.min(...runs.filter((run) => passesOf(run) === graded).map(secondsOf));
    parts.score.textContent = `Last time you passed ${passesOf(last)} of ${graded} turns in ${clock(secondsOf(last))}.` +
      (best < Infinity ? ` Your best with all ${graded} is ${clock(best)}.` : "");
    parts.rows.replaceChildren(...turns.map(({ title, exercise, minutes }, i) => {
      const done = last.turns[i];
      const took = done ? clock((done.ended - (last.turns[i - 1]?.ended ?? last.at)) / 1000) : "–";
      const result = !exercise ? "" : done?.passed ? "Passed" : html("a", { href: `#${exercise}` }, "Practise");
      return html("tr", {}, ...[title, took, clock(60 * minutes), result].map((cell) => html("td", {}, cell)));
    }));
  }

  storage.watch(() => {
    const turn = turnNow();
    parts.start.hidden = Boolean(turn);
    parts.timer.hidden = parts.turns.hidden = parts.moves.hidden = !turn;
    // After the interview the code stays in view, to read and to copy.
    parts.editor.hidden = turn ? !turn.exercise : draft.now.text === draft.blank.text;
    parts.check.hidden = !turn;
    for (const other of turns) other.node.hidden = other !== turn;
    const last = turn === turns.at(-1);
    parts.next.textContent = last ? "Finish" : turn?.exercise && !draft.now.passed ? "Skip this turn" : "Next turn";
    parts.end.hidden = last;
    tick();
    drawResults();
  });
  setInterval(tick, 500);
}

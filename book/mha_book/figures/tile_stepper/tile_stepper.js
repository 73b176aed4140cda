// Python ran the algorithm (__init__.py). This replays its steps and draws them.

const MASKS = [["none", "none"], ["causal", "causal"], ["window", "window of 3"]];
const CODE = {
  start: "q_tile = q[rows]\nm = MIN  # the lowest finite float\nl, acc = 0, 0",
  skip: "if masked.all(): continue",
  score: "k_tile, v_tile = k[cols], v[cols]\nscores = q_tile @ k_tile.T * scale\nscores[masked] = -inf",
  rescale: "m_new = maximum(m, rowmax(scores))\nalpha = exp(m - m_new)\nl, acc = alpha * l, alpha * acc",
  add: "p = exp(scores - m_new)\nl, m = l + rowsum(p), m_new\nacc = acc + p @ v_tile",
  store: "out[rows] = acc / l\nlse[rows] = m + log(l)",
};
// What each kind of step puts in SRAM or changes there.
const FRESH = {
  start: ["q_tile", "m", "l", "acc"],
  skip: [],
  score: ["k_tile", "v_tile", "scores"],
  rescale: ["m_new", "alpha", "l", "acc"],
  add: ["p", "m", "l", "acc"],
  store: [],
};

const result = (x) => fixed(x ?? -Infinity);
const runningMax = (x) => (x === null ? "MIN" : fixed(x));
const given = (x) => fixed(x, Number.isInteger(x) ? 0 : 2);
const within = (span, i) => Boolean(span) && span[0] <= i && i < span[1];
const named = ([start, stop], one, many) => (stop - start === 1 ? `${one} ${start}` : `${many} ${start}–${stop - 1}`);
const tileName = (step) => `${named(step.rows, "query", "queries")}, ${named(step.cols, "key", "keys")}`;

/** The lines that a step runs. A query with no key has l = 0, and gets zeros, not 0 / 0. */
function codeOf({ kind, values }) {
  const empty = kind === "store" && values.lse.some(([x]) => x === null);
  return empty ? CODE.store.replace("/ l", "/ maximum(l, 1)") : CODE[kind];
}

/** Both memories and the counters, after the steps so far. */
function replay(steps, { q, k, v }) {
  const state = { held: {}, out: [], lse: [], tiles: new Map(), read: 0, written: 0 };
  for (const step of steps) {
    const { kind, rows, cols, moved, values } = step;
    const { q_tile, m, l, acc } = state.held;
    state.before = state.held;
    if (kind === "start") state.held = { q_tile: q.slice(...rows), ...values };
    else if (kind === "rescale" || kind === "add") state.held = { ...state.held, ...values };
    else state.held = { q_tile, m, l, acc }; // the last tile's numbers are gone for good
    if (kind === "score") Object.assign(state.held, { k_tile: k.slice(...cols), v_tile: v.slice(...cols) }, values);
    if (kind === "store") for (const name of ["out", "lse"]) state[name].push(...values[name]);
    if (cols) state.tiles.set(tileName(step), kind === "skip" ? "skipped" : "done");
    state[kind === "store" ? "written" : "read"] += moved;
  }
  return state;
}

function explain(step, { before, held }) {
  const queries = named(step.rows, "query", "queries");
  const keys = step.cols && named(step.cols, "key", "keys");
  const cost = `(${step.moved} bytes)`;
  switch (step.kind) {
    case "start": return ["Load.", `Copy ${queries} to SRAM ${cost}. No key has been seen yet.`];
    case "skip": return ["Skip.", `The mask hides ${keys} from ${queries}. Nothing is loaded or computed.`];
    case "score": return ["Score.", `Load ${keys} with values ${cost}. These scores exist only in SRAM.`];
    case "add": return ["Add.", "Add this tile's weights to the running sum, and its weighted values to the accumulator."];
    case "store": return ["Store.", `Divide once, and write the result for ${queries} to HBM ${cost}.`];
  }
  const unseen = held.m_new.findIndex(([x]) => x === null);
  if (unseen >= 0) return ["Rescale.", `Query ${step.rows[0] + unseen} has seen no key, so its max stays at MIN. From −∞, alpha would be NaN.`];
  const withPast = range(held.m.length).filter((i) => before.l[i][0] > 0);
  if (!withPast.length) return ["Rescale.", "These are the first scores, so they set the max. The sums are still 0."];
  const i = withPast.reduce((a, b) => (held.alpha[b][0] < held.alpha[a][0] ? b : a));
  if (held.alpha[i][0] === 1) return ["Rescale.", "No earlier max is beaten, so the sums do not change."];
  const [m, m_new, alpha] = [held.m, held.m_new, held.alpha].map((x) => result(x[i][0]));
  return ["Rescale.", `Query ${step.rows[0] + i}'s max rises from ${m} to ${m_new}, so its sums shrink by alpha = ${alpha}.`];
}

/** A grid of numbers, or of empty slots while `values` has none for them. */
function matrix(name, axis, [height, width], values, { format = result, lit = () => false, area } = {}) {
  const cell = (i, j) => {
    const x = values?.[i]?.[j];
    const state = x === undefined ? "empty" : lit(i, j) ? "lit" : "held";
    return html("span", { "data-state": state }, x === undefined ? "" : format(x));
  };
  const cells = range(height).map((i) => range(width).map((j) => cell(i, j)));
  const spoken = cells.map((row) => row.map((c) => c.textContent).join(" ").trim()).filter(Boolean).join("; ");
  return html("div", {
    class: `mha-matrix ${format === given ? "" : "mha-wide"}`,
    role: "img",
    "aria-label": `${name}: ${spoken || "empty"}`,
    "data-name": name,
    style: `--c:${colour(axis)};--columns:${width};${area ? `grid-area:${area}` : ""}`,
  }, cells);
}

/** Q, K, V and the results, set around a map of the score matrix. */
function drawHbm({ q, k, v }, steps, step, state, jumpTo) {
  const [T, S, d_h, d_v] = [q.length, k.length, q[0].length, v[0].length];
  const transposed = (x) => x[0].map((_, j) => x.map((row) => row[j]));
  const rowsIn = (kind) => (i) => step.kind === kind && within(step.rows, i);
  const keysLit = (_, j) => step.kind === "score" && within(step.cols, j);
  const label = (area, content) => html("span", { class: "mha-name", style: `grid-area:${area}` }, content);

  const tiles = steps.flatMap((first, index) => {
    if (first.kind !== "score" && first.kind !== "skip") return [];
    const status = state.tiles.get(tileName(first)) ?? "waiting";
    const [[top, bottom], [left, right]] = [first.rows, first.cols];
    // Out of the tab order: the slider reaches the same steps with one stop.
    return button({ done: "✓", skipped: right - left > 1 ? "skip" : "–", waiting: "" }[status], () => jumpTo(index), {
      tabindex: -1,
      "aria-label": `${tileName(first)}: ${status}`,
      "aria-current": step.cols && tileName(step) === tileName(first) ? "step" : null,
      "data-tile": status,
      style: `grid-area:${top + 1}/${left + 1}/${bottom + 1}/${right + 1}`,
    });
  });
  return [
    label("k-name", axisLabel("S", "Kᵀ")),
    matrix("k", "S", [d_h, S], transposed(k), { format: given, lit: keysLit, area: "k" }),
    label("q-name", axisLabel("T", "Q")),
    label("map-name", html("span", { class: "mha-note" }, "scores: never stored")),
    label("out-name", axisLabel("d_v", "out")),
    label("lse-name", "lse"),
    matrix("q", "T", [T, d_h], q, { format: given, lit: rowsIn("start"), area: "q" }),
    html("div", { class: "mha-map", style: `--rows:${T};--columns:${S}` }, tiles),
    matrix("out", "d_v", [T, d_v], state.out, { lit: rowsIn("store"), area: "out" }),
    matrix("lse", "other", [T, 1], state.lse, { lit: rowsIn("store"), area: "lse" }),
    label("v-name", axisLabel("d_v", "Vᵀ")),
    matrix("v", "d_v", [d_v, S], transposed(v), { format: given, lit: keysLit, area: "v" }),
  ];
}

/** SRAM's slots. They keep their size at a ragged edge, so nothing moves. */
function drawSram({ q, v }, n, step, { held }) {
  const [d_h, d_v] = [q[0].length, v[0].length];
  const slot = (name, axis, width, format) => html("div", {},
    html("div", { class: "mha-code" }, name),
    matrix(name, axis, [n, width], held[name], { format, lit: () => FRESH[step.kind].includes(name) }));
  const shelf = (note, ...slots) => html("div", { class: "mha-shelf" }, html("span", { class: "mha-note" }, note), slots);
  return [
    shelf("copied from HBM", slot("q_tile", "T", d_h, given), slot("k_tile", "S", d_h, given), slot("v_tile", "d_v", d_v, given)),
    shelf("this tile only", slot("scores", "accent", n), slot("p", "accent", n)),
    shelf("running max, sum and accumulator",
      ["m", "m_new"].map((name) => slot(name, "other", 1, runningMax)), slot("alpha", "other", 1), slot("l", "accent", 1), slot("acc", "d_v", d_v)),
  ];
}

function drawMeter(steps, state, standard) {
  const [moved, total] = [state.read + state.written, steps.reduce((sum, step) => sum + step.moved, 0)];
  const share = (n) => `${(100 * n) / Math.max(total, standard)}%`;
  const bar = (name, axis, now, end, text) => [
    html("span", {}, name),
    html("span", { class: "mha-bar", style: `--c:${colour(axis)};--now:${share(now)};--end:${share(end)}` }),
    html("b", { "data-meter": name }, text),
  ];
  const count = (status) => [...state.tiles.values()].filter((s) => s === status).length;
  return [
    html("span", { class: "mha-note" }, "HBM traffic in bytes (4 per number)"),
    bar("tiled", "accent", moved, total, `${moved} of ${total}`),
    bar("standard", "other", standard, standard, `${standard} in all`),
    html("span", { class: "mha-note", "data-meter": "tiles" },
      `Read ${state.read}, written ${state.written}. Tiles: ${count("done")} scored, ${count("skipped")} skipped.`),
  ].flat();
}

function render({ model, el }) {
  const run = () => model.get("runs")[model.get("mask")][model.get("block_size")];
  const sizes = Object.keys(model.get("runs").none).map((n) => [Number(n), `${n}×${n}`]);
  const options = controls(choice(model, "block_size", "Tile", sizes), choice(model, "mask", "Mask", MASKS));
  const player = stepper(model, "step", () => run().length, { delay: 1600, alsoWatch: ["block_size", "mask"] });
  // Another run starts from its beginning. Capturing does that before the choice lands.
  options.addEventListener("click", (event) => event.target.matches('[aria-pressed="false"]') && player.jump(0), true);

  const story = html("p", { "aria-live": "polite" });
  const code = html("div", { class: "mha-code" });
  const [hbm, sram, meter] = ["hbm", "sram", "meter"].map((name) => html("div", { class: `mha-${name}` }));
  const memory = (name, note, content) => html("div", { class: "mha-memory", role: "group", "aria-label": name, tabindex: 0 },
    html("p", {}, html("b", {}, name), " ", html("span", { class: "mha-note" }, note)), content);
  frame(el, "tiles", "FlashAttention, tile by tile",
    options,
    player,
    html("div", { class: "mha-story" }, story, code),
    html("div", { class: "mha-panels" }, memory("HBM", "large and slow. Tap a tile to jump to it.", hbm), memory("SRAM", "small and fast, inside an SM", sram)),
    meter);

  watch(model, ["step", "block_size", "mask"], () => {
    const [steps, inputs] = [run(), model.get("inputs")];
    const past = steps.slice(0, model.get("step") + 1);
    const [step, state] = [past.at(-1), replay(past, inputs)];
    const [verb, sentence] = explain(step, state);
    story.replaceChildren(html("b", {}, verb), " ", sentence);
    code.textContent = codeOf(step);
    hbm.replaceChildren(...drawHbm(inputs, steps, step, state, player.jump));
    sram.replaceChildren(...drawSram(inputs, model.get("block_size"), step, state));
    meter.replaceChildren(...drawMeter(steps, state, model.get("standard_bytes")));
  });
}

export default { render };

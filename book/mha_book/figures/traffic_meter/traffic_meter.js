const MAX_REGISTERS = 255;
const SIDE = 200; // of the score matrix, in the drawing's units
const MARGIN = 20;

/** The score matrix, with one strip for each program, as long as the keys it loads. */
function programs({ keys_read: strips }) {
  const S = Math.max(...strips);
  const height = SIDE / strips.length;
  const label = (name, text, place) =>
    svg("text", { class: "mha-axis", style: `--c:${colour(name)}`, "text-anchor": "middle", ...place }, text);
  const middle = MARGIN + SIDE / 2;
  const size = MARGIN + SIDE + 1;
  return svg(
    "svg",
    { viewBox: `0 0 ${size} ${size}`, width: size, role: "img", "aria-label": `${strips.length} programs, each a strip of the scores` },
    label("S", `${S} keys`, { x: middle, y: 13 }),
    label("T", "queries", { transform: `translate(12 ${middle}) rotate(-90)` }),
    svg("rect", { class: "mha-matrix", x: MARGIN, y: MARGIN, width: SIDE, height: SIDE }),
    strips.map((keys, i) =>
      svg("rect", { class: "mha-strip", x: MARGIN, y: MARGIN + i * height + 0.75, width: (SIDE * keys) / S, height: height - 1.5 }),
    ),
  );
}

/** A labelled bar. `parts` is [[amount, colour], ...], and `most` fills the track. */
function bar(name, title, value, parts, most) {
  const pieces = parts.map(([n, c]) => html("span", { style: `width:${(100 * n) / most}%;background:${c}` }));
  return html(
    "div",
    { "data-bar": name },
    html("div", { class: "mha-heading" }, html("span", {}, title), html("b", {}, value)),
    html("div", { class: "mha-track" }, pieces),
  );
}

const swatch = (c, text) => html("span", {}, html("i", { style: `background:${c}` }), text);

function registerPressure({ registers, spilled }) {
  if (spilled) return `But the tile no longer fits in registers: each thread spills ${spilled} bytes.`;
  return registers < MAX_REGISTERS ? "The tile fits in registers." : "But there is no register to spare.";
}

function render({ model, el }) {
  const runs = model.get("runs");
  const standard = model.get("standard");
  const sizes = [...new Set(runs.map((run) => run.rows))].sort((a, b) => a - b);
  const plain = standard.once + standard.matrices;
  const most = Math.max(plain, ...runs.map((run) => run.once + run.again));
  const [ONCE, AGAIN, MATRICES] = ["other", "S", "bad"].map(colour);
  const picture = html("div", { class: "mha-picture" });
  const bars = html("div", { class: "mha-bars" });
  const verdict = html("p", { class: "mha-verdict", role: "status" });
  frame(
    el,
    "traffic-meter",
    "Bytes requested against tile size",
    controls(slider(model, "rows", "Queries per tile", { values: sizes }), toggle(model, "causal", "Causal")),
    html("div", { class: "mha-panels" }, picture, bars),
    verdict,
  );

  watch(model, ["rows", "causal"], () => {
    const run = runs.find((r) => r.rows === model.get("rows") && r.causal === model.get("causal"));
    const total = run.once + run.again;
    const registers = `${run.registers} of ${MAX_REGISTERS}${run.spilled ? ", spills" : ""}`;
    picture.replaceChildren(programs(run), html("p", { class: "mha-note" }, `${run.keys_read.length} programs, one strip each`));
    bars.replaceChildren(
      bar("standard", "Standard attention", bytes(plain), [[standard.once, ONCE], [standard.matrices, MATRICES]], most),
      bar("kernel", "The kernel", bytes(total), [[run.once, ONCE], [run.again, AGAIN]], most),
      html("div", { class: "mha-note mha-key" }, swatch(ONCE, "moved once"), swatch(MATRICES, "scores and weights"), swatch(AGAIN, "K and V, by each program")),
      bar("registers", `Registers per thread, ${model.get("card")}`, registers, [[run.registers, colour(run.spilled ? "bad" : "accent")]], MAX_REGISTERS),
    );
    verdict.textContent =
      `The kernel requests ${Math.round((100 * total) / plain)}% of standard attention's bytes. ` +
      registerPressure(run);
  });
}

export default { render };

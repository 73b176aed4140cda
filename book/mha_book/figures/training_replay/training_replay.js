const LABELS = 14; // pixels beside the large map, for its characters
const CURVE = { height: 118, left: 22, right: 18, top: 8, bottom: 34 };

const visible = (character) => (character === " " ? "␣" : character);
// By the square root, or an untrained head's even weights would be too faint to see.
const shade = (weight) => Math.sqrt(weight).toFixed(2);

/** One unit square for each weight that is not zero. */
const squares = (rows) =>
  rows.flatMap((row, y) => row.map((weight, x) =>
    weight > 0 && svg("rect", { x, y, width: 1, height: 1, "fill-opacity": shade(weight) })));

/** The loss at each snapshot, against the logarithm of the step. */
function curve(width, { moments, baseline }, now) {
  const { height, left, right, top, bottom } = CURVE;
  const last = moments.at(-1).step;
  const highest = Math.ceil(Math.max(baseline, ...moments.map((m) => m.loss)));
  const x = (step) => left + ((width - left - right) * Math.log1p(step)) / Math.log1p(last);
  const y = (loss) => top + (height - top - bottom) * (1 - loss / highest);
  const line = (some, kind) => svg("polyline", { class: kind, points: some.map((m) => `${x(m.step)},${y(m.loss)}`).join(" ") });
  const level = (loss, kind) => svg("path", { class: kind, d: `M${left} ${y(loss)}H${width - right}` });
  const text = (x, y, words, anchor) => svg("text", { x, y, "text-anchor": anchor }, words);
  const ticks = [0, ...range(9).map((n) => 10 ** (n + 1)).filter((step) => step <= last)];
  return svg("svg", { width, height, "aria-hidden": true },
    level(0, "mha-floor"), level(baseline, "mha-baseline"),
    text(left + 2, y(baseline) + 13, `bigram ${fixed(baseline)}`, "start"),
    [0, highest].map((loss) => text(left - 6, y(loss) + 4, `${loss}`, "end")),
    ticks.map((step) => text(x(step), y(0) + 14, step.toLocaleString("en"), "middle")),
    text(width / 2, height - 4, "step, on a log scale", "middle"),
    line(moments, "mha-ahead"), line(moments.slice(0, now + 1), "mha-so-far"),
    svg("circle", { cx: x(moments[now].step), cy: y(moments[now].loss), r: 5 }));
}

/** One head's map, with its characters, and a frame round the chosen query's row. */
function largeMap(width, rows, text, query) {
  const cell = (width - LABELS - 1) / text.length;
  const middle = (i) => LABELS + (i + 0.5) * cell;
  const label = (x, y, i, chosen) => svg("text", { x, y, class: chosen ? "mha-chosen" : null }, visible(text[i]));
  return svg("svg", { width, height: width, "aria-hidden": true },
    text.map((_, i) => [label(middle(i), LABELS - 4, i, false), label(LABELS / 2 - 1, middle(i) + 4, i, i === query)]),
    svg("g", { class: "mha-squares", transform: `translate(${LABELS} ${LABELS}) scale(${cell})` }, squares(rows)),
    svg("path", { class: "mha-diagonal", d: `M${LABELS} ${LABELS}L${width - 1} ${width - 1}` }),
    svg("rect", { class: "mha-row", x: LABELS, y: LABELS + query * cell, width: cell * text.length, height: cell }));
}

function render({ model, el }) {
  const run = model.get("run");
  const { L, H, text, moments } = run;
  const T = text.length;
  const stored = model.get("weights");
  const levels = new Uint8Array(stored.buffer, stored.byteOffset, stored.byteLength);
  const weightsOf = (head) => {
    const start = (model.get("moment") * L * H + head) * T * T;
    return range(T).map((i) => range(T).map((j) => levels[start + i * T + j] / 255));
  };
  const nameOf = (head) => `Block ${Math.floor(head / H)}, head ${head % H}`;

  // All the samples share one grid cell, so that the tallest sets a steady height.
  const samples = moments.map(({ sample }) =>
    html("p", { class: "mha-code" }, sample.map(([piece, madeUp]) => (madeUp ? html("u", {}, piece) : piece))));
  const [status, plot] = [html("p", { class: "mha-status", "aria-live": "polite" }), html("div", { class: "mha-curve" })];
  const heads = range(L * H).map((head) => button([], () => update(model, { head }), { "aria-label": nameOf(head) }));
  const grid = html("div", { class: "mha-heads", style: `--H:${H}` },
    html("span"), range(H).map((h) => html("span", { class: "mha-note" }, `head ${h}`)),
    range(L).map((l) => [html("span", { class: "mha-note mha-upright" }, `block ${l}`), heads.slice(l * H, (l + 1) * H)]));

  const [title, map] = [html("b"), html("div", { class: "mha-large" })];
  const [reads, expects] = [html("p", { class: "mha-reads" }), html("p", { class: "mha-expects" })];
  const pick = (event) => {
    const share = (event.clientY - map.getBoundingClientRect().top - LABELS) / (map.clientWidth - LABELS - 1);
    update(model, { query: clamp(Math.floor(share * T), 0, T - 1) });
  };
  map.addEventListener("click", pick);

  frame(el, "replay", "A language model's training, replayed",
    stepper(model, "moment", () => moments.length, { delay: 900 }),
    html("div", { class: "mha-panels" },
      html("div", {}, html("p", {}, html("b", {}, "Sample"), html("span", { class: "mha-note" }, " with made-up words underlined")),
        html("div", { class: "mha-samples" }, samples)),
      html("div", {}, status, plot)),
    html("div", { class: "mha-panels" },
      html("div", { class: "mha-stack" },
        html("p", {}, html("b", {}, "Attention maps"), html("span", { class: "mha-note" }, " (choose one)")), grid,
        slider(model, "query", "Query", { max: T - 1, format: (i) => `${i}: ${visible(text[i])}` }), reads, expects),
      html("div", {}, html("p", {}, title), map,
        html("p", { class: "mha-note" }, "Rows are queries and columns are keys. On the dashed line, a token attends to itself. The shade follows the weight's square root."))));

  function drawMoment() {
    const now = model.get("moment");
    samples.forEach((sample, i) => sample.classList.toggle("mha-now", i === now));
    status.replaceChildren(html("b", {}, `Step ${moments[now].step.toLocaleString("en")}`), `: held-out loss ${fixed(moments[now].loss)}`);
    if (plot.clientWidth) plot.replaceChildren(curve(plot.clientWidth, run, now));
    heads.forEach((node, head) =>
      node.replaceChildren(svg("svg", { class: "mha-squares", viewBox: `0 0 ${T} ${T}`, "aria-hidden": true }, squares(weightsOf(head)))));
  }

  function drawHead() {
    const [head, query] = [model.get("head"), model.get("query")];
    const rows = weightsOf(head);
    const top = rows[query].indexOf(Math.max(...rows[query]));
    const chip = (character) => html("span", { class: "mha-chip" }, visible(character));
    heads.forEach((node, i) => node.setAttribute("aria-pressed", i === head));
    title.textContent = nameOf(head);
    if (map.clientWidth) map.replaceChildren(largeMap(map.clientWidth, rows, text, query));
    reads.replaceChildren(
      html("span", { class: "mha-strip", "aria-hidden": true }, text.map((character, j) =>
        html("span", { class: j === query ? "mha-chosen" : j > query ? "mha-later" : null, style: `--w:${shade(rows[query][j])}` }, visible(character)))),
      `Most weight (${Math.round(100 * rows[query][top])}%) is on `, chip(text[top]), ` at position ${top}`);
    const guesses = moments[model.get("moment")].guesses[query];
    expects.replaceChildren("Predicts next:", ...guesses.flatMap(([character, percent]) => [" ", chip(character), `\u00a0(${percent}%)`]));
  }

  watch(model, ["moment"], drawMoment);
  watch(model, ["moment", "head", "query"], drawHead);
  watchWidth(plot, drawMoment);
  watchWidth(map, drawHead);
}

export default { render };

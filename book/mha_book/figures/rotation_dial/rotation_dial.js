const MAX_POSITION = 32; // these two are the traits' limits in __init__.py
const MAX_SHIFT = 200;
const BASES = [[100, "100"], [10000, "10,000"], [500000, "500,000"]];
const LAYOUTS = [["half", "half"], ["interleaved", "interleaved"]];
const TRAITS = ["q", "k", "query_position", "key_position", "shift", "base", "pairing"];
const RADIUS = 54; // of a dial, in a picture that runs from -66 to 66
const CURVE = { height: 150, left: 38, right: 12, top: 10, bottom: 38 }; // in pixels

// A slider cannot wait for Python, so this repeats apply_rope() one pair at a time.
function rotatePairs({ q, k, base, pairing }, m, n) {
  const d_h = q.length;
  return range(d_h / 2).map((i) => {
    const features = pairing === "half" ? [i, i + d_h / 2] : [2 * i, 2 * i + 1];
    const frequency = base ** ((-2 * i) / d_h);
    const rotate = (x, position) => {
      const [x1, x2] = features.map((f) => x[f]);
      const [cos, sin] = [Math.cos(position * frequency), Math.sin(position * frequency)];
      return [x1 * cos - x2 * sin, x1 * sin + x2 * cos];
    };
    const [query, key] = [rotate(q, m), rotate(k, n)];
    return { features, frequency, query, key, atRest: [rotate(q, 0), rotate(k, 0)], dot: query[0] * key[0] + query[1] * key[1] };
  });
}

const total = (pairs) => pairs.reduce((sum, pair) => sum + pair.dot, 0);

function drawDial({ features, frequency, query, key, atRest, dot }, longest) {
  const toScreen = ([x, y]) => [(x * RADIUS) / longest, (-y * RADIUS) / longest];
  const ray = (point, axis, style) => svg("path", { d: `M0 0L${toScreen(point)}`, stroke: colour(axis), ...style });
  const tip = (point, axis, letter) =>
    svg("g", { transform: `translate(${toScreen(point)})`, "data-vector": letter },
      svg("circle", { r: 9, fill: "var(--mha-paper)", stroke: colour(axis), "stroke-width": 2 }),
      svg("text", { y: letter === "q" ? 3 : 4.5, "text-anchor": "middle", "font-weight": 600 }, letter));

  // The signed angle from k to q, the short way round.
  const between = Math.atan2(key[0] * query[1] - key[1] * query[0], dot);
  const start = Math.atan2(key[1], key[0]);
  const rim = (angle) => [RADIUS * Math.cos(angle), -RADIUS * Math.sin(angle)];
  const wedge = `M0 0L${rim(start)}A${RADIUS} ${RADIUS} 0 0 ${between > 0 ? 0 : 1} ${rim(start + between)}Z`;
  const degrees = Math.round((Math.abs(between) * 180) / Math.PI);

  const dashed = { "stroke-dasharray": "3 3", "stroke-width": 1.2 };
  return html("div", { class: "mha-pair" },
    html("p", {}, axisLabel("d_h", `features ${features.join(" and ")}`)),
    html("p", { class: "mha-note" }, `frequency ${Number(frequency.toPrecision(2))}`),
    svg("svg", { viewBox: "-66 -66 132 132", role: "img", "aria-label": `q and k are ${degrees} degrees apart`, "data-longest": longest },
      svg("circle", { r: RADIUS, fill: "none", stroke: "var(--mha-line)" }),
      svg("path", { d: wedge, fill: colour("accent"), opacity: 0.25 }),
      ray(atRest[0], "T", dashed), ray(atRest[1], "S", dashed),
      ray(key, "S", { "stroke-width": 2.5 }), ray(query, "T", { "stroke-width": 2.5 }),
      tip(key, "S", "k"), tip(query, "T", "q")),
    html("p", {}, `${degrees}°, adds `, html("b", { "data-dot": dot }, fixed(dot))));
}

/** The score at every distance that the sliders reach, with a mark at this one. */
function drawCurve(s, distance, score, width) {
  const { height, left, right, top, bottom } = CURVE;
  const distances = range(2 * MAX_POSITION + 1).map((i) => i - MAX_POSITION);
  const scores = distances.map((d) => total(rotatePairs(s, d, 0)));
  const [low, high] = [Math.min(0, ...scores), Math.max(0, ...scores)];
  const x = (d) => left + ((d + MAX_POSITION) / (2 * MAX_POSITION)) * (width - left - right);
  const y = (value) => top + ((high - value) / (high - low || 1)) * (height - top - bottom);
  const label = (at, text, anchor) => svg("text", { x: at[0], y: at[1], "text-anchor": anchor, class: "mha-tick" }, text);
  const levels = [0, ...[low, high].filter((value) => Math.abs(y(value) - y(0)) > 14)];
  return svg("svg", { width, height, role: "img", "aria-label": `The score against the relative position. At ${distance} it is ${fixed(score)}.` },
    levels.map((value) => [
      svg("path", { d: `M${left} ${y(value)}H${width - right}`, stroke: "var(--mha-line)", opacity: value ? 0.4 : 1 }),
      label([left - 6, y(value) + 4], value ? fixed(value, 1) : "0", "end"),
    ]),
    [-1, -0.5, 0, 0.5, 1].map((part) => label([x(part * MAX_POSITION), height - 21], fixed(part * MAX_POSITION, 0), "middle")),
    label([x(0), height - 4], "relative position: query − key", "middle"),
    svg("polyline", { points: distances.map((d, i) => [x(d), y(scores[i])]).join(" "), fill: "none", stroke: colour("accent"), "stroke-width": 1.8, "stroke-linejoin": "round" }),
    svg("path", { d: `M${x(distance)} ${top}V${height - bottom}`, stroke: "var(--mha-other)", "stroke-dasharray": "3 3" }),
    svg("circle", { class: "mha-mark", cx: x(distance), cy: y(score), r: 5.5, stroke: "var(--mha-paper)", "stroke-width": 2 }));
}

function render({ model, el }) {
  const dials = html("div", { class: "mha-pairs" });
  const readout = html("p", { class: "mha-readout", "aria-live": "polite" });
  const curve = html("div", { class: "mha-curve", style: `height:${CURVE.height}px` });
  frame(el, "dial", "Rotation dial",
    html("div", { class: "mha-settings" },
      slider(model, "query_position", "Query at", { max: MAX_POSITION }),
      slider(model, "key_position", "Key at", { max: MAX_POSITION }),
      slider(model, "shift", "Move both", { max: MAX_SHIFT, format: (shift) => `+${shift}` })),
    dials, readout, curve,
    controls(choice(model, "base", "Base", BASES), choice(model, "pairing", "Layout", LAYOUTS)),
    html("p", { class: "mha-note" }, "Frequencies are in radians per token. Dashed lines show q and k at position 0. The shaded angle between the rotated q and k sets what a pair adds to the score."));

  function draw() {
    const s = Object.fromEntries(TRAITS.map((key) => [key, model.get(key)]));
    const [m, n] = [s.query_position + s.shift, s.key_position + s.shift];
    const pairs = rotatePairs(s, m, n);
    const score = total(pairs);
    const longest = Math.max(...pairs.flatMap(({ atRest }) => atRest.map((vector) => Math.hypot(...vector)))) || 1;
    dials.replaceChildren(...pairs.map((pair) => drawDial(pair, longest)));
    readout.replaceChildren(
      html("span", {}, axisLabel("T", `q at ${m}`), ", ", axisLabel("S", `k at ${n}`), `, relative position ${fixed(m - n, 0)}`), " ",
      html("span", {}, "score q · k = ", html("b", { "data-score": score }, fixed(score, 3))));
    if (curve.clientWidth) curve.replaceChildren(drawCurve(s, m - n, score, curve.clientWidth));
  }
  watch(model, TRAITS, draw);
  watchWidth(curve, draw);
}

export default { render };

const CONTROLS = ["model", "gpu", "gpu_count", "batch", "context", "weight_bits", "cache_bits"];
const PHASES = { decode: colour("accent"), prefill: colour("H") };
const INTENSITIES = [0.2, 50000]; // the roofline's axes: FLOPs per byte
const SPEEDS = [0.01e12, 5000e12]; // and FLOPs per second

const whole = (n) => Math.round(n).toLocaleString("en-US");
const rounded = (n) => Number(n.toPrecision(3)).toLocaleString("en-US", { maximumSignificantDigits: 3 });
// Powers of ten rather than bytes()'s powers of two, to match the bandwidths.
function size(n) {
  const power = clamp(Math.floor(Math.log10(n) / 3), 0, 4);
  return `${rounded(n / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}
const duration = (s) => (s >= 1 ? `${rounded(s)} s` : s >= 1e-3 ? `${rounded(s * 1e3)} ms` : `${rounded(s * 1e6)} µs`);

// Python tabulates one sequence. This scales it up, and repeats costs.Cost and costs.max_batch.
function calculate(tables, chosen) {
  const at = (key) => tables.offered[key].indexOf(chosen[key]);
  const [m, gpu, { batch, context, gpu_count }] = [tables.models[at("model")], tables.gpus[at("gpu")], chosen];
  const weights = (m.parameters * chosen.weight_bits) / 8;
  const each = (m.cache[at("context")] * chosen.cache_bits) / 8;
  const memory = gpu.memory * gpu_count;
  const pass = (phase, tokens) => {
    const flops = batch * m[phase][at("context")];
    const moved = (m.read[Math.round(Math.log2(tokens))] * chosen.weight_bits) / 8 + batch * each;
    const seconds = Math.max(flops / gpu.flops, moved / gpu.bandwidth) / gpu_count;
    const bound = flops / moved < gpu.flops / gpu.bandwidth ? "memory" : "compute";
    return { intensity: flops / moved, seconds, speed: tokens / seconds, bound };
  };
  const most = Math.max(0, Math.floor((memory - weights) / each));
  return {
    m, gpu, weights, each, memory, most, cache: batch * each, fits: batch <= most,
    decode: pass("decode", batch), prefill: pass("prefill", batch * context),
  };
}

/** A displayed number that carries its exact value. */
const figure = (name, value, text, tag = "b") => html(tag, { "data-figure": name, "data-value": value }, text);
const swatch = (kind) => html("span", { class: `mha-swatch mha-${kind}`, "aria-hidden": true });

/** How the cache grows: by the token, more slowly past a window, and from a fixed state. */
function growth({ per_token, past_window, state }, { cache_bits }) {
  const bytes = (name, numbers, format) => figure(name, (numbers * cache_bits) / 8, format((numbers * cache_bits) / 8));
  return html("span", {}, bytes("per_token", per_token, whole), " bytes per token",
    past_window !== null && [", then ", bytes("past_window", past_window, whole), " past the window"],
    state > 0 && [", plus a fixed state of ", bytes("state", state, size)]);
}

function memoryPanel({ m, weights, cache, memory, most, fits }, { context }) {
  const percent = (n) => `${(100 * n) / Math.max(memory, weights + cache)}%`;
  const room = weights > memory ? "The weights alone are too big."
    : `There is room for ${whole(most)} ${most === 1 ? "sequence" : "sequences"} of ${whole(context)} tokens.`;
  return [
    html("div", { class: "mha-legend" },
      html("span", {}, swatch("weights"), "weights ", figure("weights", weights, size(weights))),
      html("span", {}, swatch("cache"), m.state ? "KV cache and state " : "KV cache ", figure("cache", cache, size(cache))),
      html("span", {}, swatch("capacity"), "GPU memory ", figure("memory", memory, size(memory)))),
    html("div", { class: "mha-memory", "aria-hidden": true },
      html("span", { class: "mha-weights", style: `width:${percent(weights)}` }),
      html("span", { class: "mha-cache", style: `width:${percent(cache)}` }),
      html("span", { class: "mha-capacity", style: `width:${percent(memory)}` }),
      !fits && html("span", { class: "mha-overflow", style: `left:${percent(memory)}` })),
    html("p", { class: "mha-verdict" },
      axisLabel(fits ? "good" : "bad", fits ? "Fits. " : `Does not fit, by ${size(weights + cache - memory)}. `),
      figure("most", most, room, "span")),
  ];
}

function boundsTable(result, { batch }) {
  const row = (label, key, format) => html("tr", {}, html("th", { scope: "row" }, label),
    Object.keys(PHASES).map((phase) => figure(`${phase}.${key}`, result[phase][key], format(result[phase][key]), "td")));
  const heading = (phase) => html("th", { scope: "col" }, swatch(phase), phase);
  return html("table", {},
    html("thead", {}, html("tr", {}, html("th", { scope: "col" }, result.fits ? "One pass" : "If it did fit"), Object.keys(PHASES).map(heading))),
    html("tbody", {},
      row("FLOPs per byte", "intensity", rounded),
      row("bottleneck", "bound", String),
      row("latency, at least", "seconds", duration),
      row("tokens/s, at most", "speed", rounded),
      html("tr", {}, html("th", { scope: "row" }, "… per sequence"),
        Object.keys(PHASES).map((phase) => html("td", {}, rounded(result[phase].speed / batch))))));
}

/** `trail` holds the results at every batch size. Speeds are for one GPU, so the axes never move. */
function roofline(width, result, trail) {
  const { flops, bandwidth, name } = result.gpu;
  const [height, left, right, top, bottom] = [236, 42, width - 10, 22, 198];
  const logScale = ([low, high], from, to) => (v) => from + ((to - from) * Math.log(clamp(v, low, high) / low)) / Math.log(high / low);
  const [x, y] = [logScale(INTENSITIES, left, right), logScale(SPEEDS, bottom, top)];
  const onRoof = (intensity) => [x(intensity), y(Math.min(flops, bandwidth * intensity))];
  const text = (content, px, py, anchor, extra = {}) => svg("text", { x: px, y: py, "text-anchor": anchor, ...extra }, content);
  const ridge = flops / bandwidth;
  const roof = [INTENSITIES[0], ridge, INTENSITIES[1]].map(onRoof).join(" ");

  const grid = [
    [1, 10, 100, 1000, 10000].map((v) => [
      svg("path", { class: "mha-grid", d: `M${x(v)} ${top}V${bottom}` }), text(whole(v), x(v), bottom + 15, "middle")]),
    [0.1, 1, 10, 100, 1000].map((v) => [
      svg("path", { class: "mha-grid", d: `M${left} ${y(v * 1e12)}H${right}` }), text(rounded(v), left - 5, y(v * 1e12) + 4, "end")]),
  ];
  const dots = trail.map(({ decode, fits }) => {
    const [cx, cy] = onRoof(decode.intensity);
    return svg("circle", { cx, cy, r: 3, stroke: PHASES.decode, fill: fits ? PHASES.decode : "var(--mha-paper)" });
  });
  const [decodeAt, prefillAt] = Object.keys(PHASES).map((phase) => onRoof(result[phase].intensity));
  const beyond = result.prefill.intensity > INTENSITIES[1];
  const label = (content, px, py, anchor, phase) => text(content, px, py, anchor, { class: "mha-axis mha-halo", style: `--c:${PHASES[phase]}` });
  const description = `Roofline of the ${name}, with its ridge point at ${whole(ridge)} FLOPs per byte. `
    + `Decode is ${result.decode.bound}-bound, and prefill is ${result.prefill.bound}-bound.`;

  return svg("svg", { width, height, role: "img", "aria-label": description },
    svg("polygon", { points: `${roof} ${right},${bottom} ${left},${bottom}`, fill: "var(--mha-wash)" }),
    grid,
    svg("path", { d: `M${onRoof(ridge)}V${bottom}`, stroke: "var(--mha-muted)", "stroke-dasharray": "3 3" }),
    text(`ridge ${whole(ridge)}`, x(ridge) + 6, bottom - 23, "start"),
    text("← memory", x(ridge) - 6, bottom - 7, "end"),
    text("compute →", x(ridge) + 6, bottom - 7, "start"),
    svg("polyline", { points: roof, fill: "none", stroke: "var(--mha-ink)", "stroke-width": 1.5 }),
    dots,
    svg("rect", { class: "mha-marker", "data-phase": "prefill", x: prefillAt[0] - 6, y: prefillAt[1] - 6, width: 12, height: 12, fill: PHASES.prefill }),
    svg("circle", { class: "mha-marker", "data-phase": "decode", cx: decodeAt[0], cy: decodeAt[1], r: 7, fill: PHASES.decode }),
    label("decode", decodeAt[0] + 9, decodeAt[1] + 18, "start", "decode"),
    label(beyond ? "prefill →" : "prefill", prefillAt[0] + 8, prefillAt[1] - 11, "end", "prefill"),
    text(`TFLOP/s on one ${name}`, 0, 12, "start"),
    text("arithmetic intensity, FLOPs/byte", (left + right) / 2, height - 4, "middle"));
}

function render({ model, el }) {
  const tables = model.get("tables");
  const list = (key, label, text) => menu(model, key, label, tables.offered[key].map((value, i) => [value, text(value, i)]));
  const [about, memory, plot, bounds] = ["about", "fit", "roofline", "bounds"].map((name) => html("div", { class: `mha-${name}` }));
  const spoken = html("p", { class: "mha-spoken", role: "status" });

  frame(el, "cache_calculator", "Cache calculator",
    html("div", { class: "mha-menus" },
      list("model", "Model", String),
      list("gpu", "GPU", (_, i) => tables.gpus[i].name),
      list("gpu_count", "GPU count", (n) => `× ${n}`),
      list("weight_bits", "Weights", (bits) => `${bits}-bit`),
      list("cache_bits", "KV cache", (bits) => `${bits}-bit`)),
    controls(
      slider(model, "batch", "Batch size", { values: tables.offered.batch, format: whole }),
      slider(model, "context", "Context", { values: tables.offered.context, format: whole })),
    about, memory, html("div", { class: "mha-panels" }, plot, bounds), spoken,
    html("p", { class: "mha-note" },
      "These are bounds from published peak figures, not measurements. They leave out activations, "
      + "use the 16-bit FLOP/s for every dtype, and shard the weights and the cache evenly, with free communication. "
      + "GPU memory is the nominal size in 10⁹ bytes, up to 7% less than the real one."));

  function draw() {
    const chosen = Object.fromEntries(CONTROLS.map((key) => [key, model.get(key)]));
    const result = calculate(tables, chosen);
    const { summary, max_context } = result.m;
    const parts = summary.map(([text, axis]) => (axis ? axisLabel(axis, text) : html("span", {}, text)));
    about.replaceChildren(...parts, growth(result.m, chosen));
    memory.replaceChildren(...memoryPanel(result, chosen));
    bounds.replaceChildren(boundsTable(result, chosen),
      html("p", { class: "mha-note" }, "Small dots are decode at other batch sizes, hollow if they do not fit."),
      html("p", { class: "mha-note mha-past" }, max_context && chosen.context > max_context
        ? `This model's context length is ${whole(max_context)} tokens.` : ""));
    spoken.textContent = `KV cache ${size(result.cache)}. ${result.fits ? "Fits" : "Does not fit"}. `
      + `Decode throughput is at most ${rounded(result.decode.speed)} tokens per second.`;
    const trail = tables.offered.batch.map((batch) => calculate(tables, { ...chosen, batch }));
    if (plot.clientWidth) plot.replaceChildren(roofline(plot.clientWidth, result, trail));
  }
  watch(model, CONTROLS, draw);
  watchWidth(plot, draw);
}

export default { render };

// Helpers placed before every widget's own script (see base.py).
// Nothing here parses HTML, so a reader's text is always shown as text.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== undefined && value !== null) node.setAttribute(name, value);
  }
  // JupyterLab takes the arrow keys unless the focused element itself objects.
  if (node.matches("input, button, select, textarea, [tabindex]")) {
    node.setAttribute("data-lm-suppress-shortcuts", "true");
  }
  node.append(...children.flat(Infinity).filter((c) => c !== null && c !== undefined && c !== false));
  return node;
}

/** An HTML element: html("p", { class: "mha-note", onclick }, "text", child). */
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

/** The same for SVG. */
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const range = (n) => Array.from({ length: n }, (_, i) => i);
const clamp = (x, low, high) => Math.min(Math.max(x, low), high);

/** Like join(), but for elements as well as text. */
const joined = (items, separator = ", ") => items.flatMap((item, i) => (i ? [separator, item] : [item]));

/** Each arrow key's step in a grid, as [down, right]. */
const GRID_MOVES = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };

/** A number for display, with a true minus sign and no "−0.00". */
function fixed(x, digits = 2) {
  if (x === Infinity || x === -Infinity) return x > 0 ? "∞" : "−∞";
  const text = Math.abs(x).toFixed(digits);
  return x < 0 && Number(text) !== 0 ? `−${text}` : text;
}

/** The palette's colour for an axis ("T", "d_h") or a role ("accent", "good", "bad"). */
const colour = (name) => `var(--mha-${/^\w+$/.test(name) ? name : "other"}, var(--mha-other))`;

/** Text in an axis's colour; by default the axis's name. */
const axisLabel = (name, text = name) => html("span", { class: "mha-axis", style: `--c:${colour(name)}` }, text);

/** Set traits, here and in Python. */
function update(model, changes) {
  for (const [key, value] of Object.entries(changes)) model.set(key, value);
  model.save_changes();
}

/** Call `draw` now, and again whenever one of these traits changes. */
function watch(model, keys, draw) {
  for (const key of keys) model.on(`change:${key}`, () => draw());
  draw();
}

/** Call `draw(width)` whenever an element's width changes, and once it first has one. */
function watchWidth(node, draw) {
  let last = 0;
  new ResizeObserver(() => {
    const width = node.clientWidth;
    if (!width || width === last) return;
    last = width;
    requestAnimationFrame(() => draw(width)); // drawing inside the observer would loop
  }).observe(node);
}

/** Put a widget's frame in `el`, and return it. `name` becomes the class mha-<name>. */
function frame(el, name, label, ...children) {
  const classes = `mha mha-widget mha-${name} tex2jax_ignore mathjax_ignore`;
  const root = html("div", { class: classes, role: "group", "aria-label": label }, children);
  el.append(root);
  return root;
}

const controls = (...children) => html("div", { class: "mha-controls" }, children);
const button = (label, onclick, attributes = {}) => html("button", { type: "button", onclick, ...attributes }, label);

/** A slider bound to a trait. Give { min, max, step }, or { values } for a fixed list. */
function slider(model, key, label, { min = 0, max, step = 1, values, format = String }) {
  const input = html("input", { type: "range", "aria-label": label, min, max: values ? values.length - 1 : max, step });
  const shown = html("span", { class: "mha-value" });
  input.oninput = () => update(model, { [key]: values ? values[input.value] : Number(input.value) });
  watch(model, [key], () => {
    const value = model.get(key);
    input.value = values ? values.indexOf(value) : value;
    shown.textContent = format(value);
    input.setAttribute("aria-valuetext", shown.textContent);
  });
  return html("label", { class: "mha-slider" }, html("span", {}, label), input, shown);
}

/** A row of buttons bound to a trait; `options` is [[value, text], ...]. */
function choice(model, key, label, options) {
  const buttons = options.map(([value, text]) => button(text, () => update(model, { [key]: value })));
  watch(model, [key], () => buttons.forEach((b, i) => b.setAttribute("aria-pressed", options[i][0] === model.get(key))));
  const row = html("span", { class: "mha-segments" }, buttons);
  return html("div", { class: "mha-choice", role: "group", "aria-label": label }, html("span", {}, label), row);
}

/** Back, Play, Next and a slider for a trait that runs from 0 to count() - 1. Its `jump(step)` pauses there. */
function stepper(model, key, count, { delay = 1100, alsoWatch = [] } = {}) {
  let [timer, expected] = [null, null];
  const go = (step) => update(model, { [key]: (expected = clamp(step, 0, count() - 1)) });
  const atEnd = () => model.get(key) >= count() - 1;
  const pause = () => {
    timer = clearInterval(timer);
    play.textContent = "Play";
  };
  const jump = (step) => (pause(), go(step));
  const play = button("Play", () => {
    if (timer) return pause();
    play.textContent = "Pause";
    go(atEnd() ? 0 : model.get(key) + 1);
    timer = setInterval(() => {
      go(model.get(key) + 1);
      if (atEnd() || !play.isConnected) pause();
    }, delay);
  }, { class: "mha-play" });
  const back = button("Back", () => jump(model.get(key) - 1));
  const next = button("Next", () => jump(model.get(key) + 1));
  const input = html("input", { type: "range", min: 0, "aria-label": "Step", oninput: () => jump(Number(input.value)) });
  const shown = html("span", { class: "mha-value" });
  watch(model, [key, ...alsoWatch], () => {
    if (model.get(key) !== expected) pause(); // the reader chose a step some other way
    input.max = count() - 1;
    input.value = model.get(key);
    shown.textContent = `${model.get(key) + 1} / ${count()}`;
    // Not `disabled`: that would drop the keyboard's focus at either end.
    back.setAttribute("aria-disabled", model.get(key) <= 0);
    next.setAttribute("aria-disabled", atEnd());
  });
  const row = controls(html("span", { class: "mha-segments" }, back, play, next), html("span", { class: "mha-slider" }, input, shown));
  return Object.assign(row, { jump });
}

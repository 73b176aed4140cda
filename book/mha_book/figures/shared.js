// Helpers for the chapters' figures, placed after those of mha_lab/widgets/shared.js.

/** A size in binary units: 1536 → "1.5 KiB". */
function bytes(n) {
  const power = clamp(Math.floor(Math.log2(Math.max(n, 1)) / 10), 0, 4);
  const value = n / 1024 ** power;
  return `${value >= 100 ? Math.round(value) : Number(value.toPrecision(3))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** A drop-down list bound to a trait, for more options than fit in a row. */
function menu(model, key, label, options) {
  const select = html("select", { "aria-label": label }, options.map(([, text]) => html("option", {}, text)));
  select.onchange = () => update(model, { [key]: options[select.selectedIndex][0] });
  watch(model, [key], () => (select.selectedIndex = options.findIndex(([value]) => value === model.get(key))));
  return html("label", {}, html("span", {}, label), select);
}

/** A checkbox bound to a trait. */
function toggle(model, key, label) {
  const input = html("input", { type: "checkbox" });
  input.onchange = () => update(model, { [key]: input.checked });
  watch(model, [key], () => (input.checked = model.get(key)));
  return html("label", {}, input, html("span", {}, label));
}

/** Call `move(x, y)` in an SVG's own units while a mouse, pen or finger drags `handle`. */
function draggable(handle, picture, move) {
  const report = (event) => {
    const point = new DOMPoint(event.clientX, event.clientY).matrixTransform(picture.getScreenCTM().inverse());
    move(point.x, point.y);
  };
  handle.addEventListener("pointerdown", (event) => (handle.setPointerCapture(event.pointerId), report(event)));
  handle.addEventListener("pointermove", (event) => handle.hasPointerCapture(event.pointerId) && report(event));
  // Browsers ignore touch-action on shapes inside an SVG, and would scroll the page.
  handle.addEventListener("touchstart", (event) => event.preventDefault(), { passive: false });
}

const STAGES = [["x", "x"], ["view", "view"], ["transpose", "transpose"], ["contiguous", "contiguous"], ["wrong", "wrong reshape"]];
const LESSONS = {
  x: "Storage is one flat array. A stride says how far to move in it for one step along an axis.",
  view: "Each token's features are split into heads. There is a new shape, and storage is untouched.",
  transpose: "Two strides swapped places, and storage is untouched. Reading the tensor in order now jumps about.",
  contiguous: "The same tensor, copied to new storage in reading order. Each head's numbers now lie together.",
  wrong: "The right shape, but storage was just read in order. Red cells are in another token's row.",
};
const letter = (token) => String.fromCharCode(97 + token);

function render({ model, el }) {
  const tensor = () => model.get("tensors")[model.get("stage")];
  const nameOf = (element) => `${letter(model.get("elements")[element].token)}${model.get("elements")[element].feature}`;
  const shade = (head) => `--shade:${10 + (43 * head) / model.get("elements").at(-1).head}%`;
  const choose = (element) => update(model, { element });

  const code = html("p", { class: "mha-code mha-line" });
  const facts = html("p", { class: "mha-facts" });
  const logical = html("div", { class: "mha-logical", role: "group", "aria-label": "The tensor" });
  const [first, second] = ["The storage of x", "New storage"].map((label) => html("div", { class: "mha-storage", role: "group", "aria-label": label }));
  const [firstTitle, secondTitle] = range(2).map(() => html("p", { class: "mha-title" }));
  const links = svg("svg", { class: "mha-links", "aria-hidden": true });
  const picture = html("div", { class: "mha-picture" }, links, logical, firstTitle, first, second, secondTitle);
  const readout = html("div", { class: "mha-readout", "aria-live": "polite" });
  const order = html("p", { class: "mha-order mha-note" });
  const lesson = html("p", { class: "mha-lesson" });
  frame(el, "strides", "A tensor and its storage",
    choice(model, "stage", "Show", STAGES), html("div", { class: "mha-head" }, code, facts, lesson), picture, order, readout,
    html("p", { class: "mha-note" }, "b1 is feature 1 of token b, shaded by its head. Point at a cell, tap it, or use the arrow keys."));

  function cell(element, attributes) {
    return button(nameOf(element), () => choose(element), {
      class: "mha-cell", "data-element": element, style: shade(model.get("elements")[element].head),
      // Not pointerenter, which also fires when a redraw puts a cell under a resting mouse.
      onpointermove: (event) => event.pointerType === "mouse" && choose(element), ...attributes,
    });
  }

  /** Why a cell of an [H,T,d_h] tensor does not belong there, if it does not. */
  function fault({ index, element }) {
    const { names } = tensor();
    const { token, head } = model.get("elements")[element];
    if (token !== index[names.indexOf("T")]) return "token";
    return names.includes("H") && head !== index[names.indexOf("H")] ? "head" : null;
  }

  function drawTensor() {
    const { names, shape, cells } = tensor();
    const [rows, columns] = shape.slice(-2);
    const word = (name, i) => axisLabel(name, name === "T" ? `token ${letter(i)}` : `head ${i}`);
    const matrix = (panel) => html("div", { class: "mha-matrix", style: `--columns:${columns}` },
      html("span"), html("span", { class: "mha-caption" }, shape.length === 3 ? word(names[0], panel) : axisLabel("d_model", "features")),
      range(rows).map((row) => [
        html("span", { class: "mha-row" }, word(names.at(-2), row)),
        range(columns).map((column) => {
          const c = cells[(panel * rows + row) * columns + column];
          return cell(c.element, { "data-fault": fault(c), "aria-label": `${nameOf(c.element)} at index ${c.index.join(", ")}` });
        }),
      ]));
    logical.style.setProperty("--rows", Math.max(...Object.values(model.get("tensors")).map((t) => t.shape.at(-2))));
    logical.replaceChildren(...range(shape.length === 3 ? shape[0] : 1).map(matrix));
    fitRowLabels();
  }

  /** Matrices on one line share the first one's row labels. Wrapped, each needs its own. */
  function fitRowLabels() {
    logical.classList.add("mha-one-line");
    logical.classList.toggle("mha-one-line", logical.firstChild.offsetTop === logical.lastChild.offsetTop);
  }

  function drawStorage() {
    const { shared, storage } = tensor();
    const slots = (elements) => elements.map((element, offset) =>
      html("span", { class: "mha-slot" }, cell(element, { "aria-label": `${nameOf(element)} at offset ${offset}` }), html("span", { class: "mha-offset" }, String(offset))));
    first.replaceChildren(...slots(model.get("tensors").x.storage));
    // The empty row keeps its place, so that nothing below it moves.
    second.replaceChildren(...(shared ? storage.map(() => html("span", { class: "mha-slot" }, html("span", { class: "mha-empty" }), html("span", { class: "mha-offset" }))) : slots(storage)));
    firstTitle.replaceChildren(html("span", {}, html("b", {}, "Storage of x"), model.get("stage") === "x" ? "" : shared ? ": untouched" : ": still there"));
    secondTitle.replaceChildren(html("span", {}, ...(shared ? ["No new storage: nothing was copied."] : [html("b", {}, "New storage"), `: all ${storage.length} numbers copied`])));
    picture.style.setProperty("--slots", storage.length);
  }

  function drawLinks() {
    const origin = picture.getBoundingClientRect();
    const place = (node) => {
      const { x, y, width, height } = node.getBoundingClientRect();
      return new DOMRect(x - origin.x, y - origin.y, width, height);
    };
    const box = (parent, element) => place(parent.querySelector(`[data-element="${element}"]`));
    const middle = (rect) => rect.x + rect.width / 2;
    const curve = (x1, y1, x2, y2) => `C${x1} ${(y1 + y2) / 2} ${x2} ${(y1 + y2) / 2} ${x2} ${y2}`;
    const { shared, storage } = tensor();
    const chosen = model.get("element");
    const oneRow = box(first, 0).top === box(first, storage.length - 1).top;
    const copies = (shared || !oneRow ? [] : storage).map((element) => {
      const [from, to] = [box(first, element), box(second, element)];
      const y = place(first).bottom;
      const d = `M${middle(from)} ${y}${curve(middle(from), y, middle(to), to.top)}`;
      return svg("path", { d, class: element === chosen ? "mha-copied mha-chosen" : "mha-copied" });
    });
    // The link runs down the gaps between cells, so that it crosses out none of them.
    const [from, to] = [box(logical, chosen), box(shared ? first : second, chosen)];
    const [x1, x2] = [from.right + 1.5, shared && oneRow ? middle(to) : to.right + 1];
    const [y1, y2] = [place(logical).bottom, place(firstTitle).top];
    const d = `M${x1} ${from.top + 8}V${y1}${curve(x1, y1, x2, y2)}V${to.top + 8}`;
    links.replaceChildren(...copies, svg("path", { d, class: "mha-link" }));
  }

  function drawChoice() {
    const { names, strides, cells } = tensor();
    const chosen = cells.find((c) => c.element === model.get("element"));
    for (const node of picture.querySelectorAll(".mha-cell")) {
      const on = Number(node.dataset.element) === chosen.element;
      node.setAttribute("aria-current", on);
      node.tabIndex = on ? 0 : -1;
    }
    const { token, head } = model.get("elements")[chosen.element];
    const [wantedHead, wantedToken] = chosen.index;
    const complaint = {
      token: ` It is token ${letter(token)}'s, but sits in token ${letter(wantedToken)}'s row.`,
      head: ` It is head ${head}'s, but sits in head ${wantedHead}.`,
    }[fault(chosen)];
    readout.replaceChildren(
      html("p", {}, html("b", {}, nameOf(chosen.element)), " is at index [", joined(chosen.index.map((i, axis) => axisLabel(names[axis], String(i))), ", "), "].",
        complaint && html("span", { class: "mha-complaint" }, complaint)),
      html("p", { class: "mha-sum" }, "offset = ", joined(chosen.index.map((i, axis) => axisLabel(names[axis], `${i}×${strides[axis]}`)), " + "), " = ", html("b", {}, String(chosen.offset))));
    drawLinks();
  }

  picture.addEventListener("keydown", (event) => {
    if (!GRID_MOVES[event.key]) return;
    event.preventDefault();
    const [down, right] = GRID_MOVES[event.key];
    const parent = event.target.closest("[role=group]");
    const nodes = [...parent.querySelectorAll(".mha-cell")];
    const at = nodes.findIndex((node) => Number(node.dataset.element) === model.get("element"));
    let next = clamp(at + down + right, 0, nodes.length - 1);
    if (parent === logical) {
      // The matrices stand side by side, so a row runs on from one into the next.
      const [rows, columns] = tensor().shape.slice(-2);
      const row = clamp((Math.floor(at / columns) % rows) + down, 0, rows - 1);
      const x = clamp(Math.floor(at / (rows * columns)) * columns + (at % columns) + right, 0, nodes.length / rows - 1);
      next = (Math.floor(x / columns) * rows + row) * columns + (x % columns);
    }
    choose(Number(nodes[next].dataset.element));
    nodes[next].focus();
  });

  watch(model, ["stage", "tensors"], () => {
    const { names, shape, strides, contiguous, cells } = tensor();
    const list = (numbers) => joined(numbers.map((n, axis) => axisLabel(names[axis], String(n))), ", ");
    code.textContent = tensor().code;
    facts.replaceChildren(
      html("span", {}, "[", joined(names.map((name) => axisLabel(name)), ", "), "] = [", list(shape), "]"),
      html("span", {}, "strides (", list(strides), ")"),
      html(contiguous ? "span" : "b", {}, contiguous ? "contiguous" : "not contiguous"));
    order.replaceChildren("Read in order, the tensor visits offsets ", html("b", {}, cells.map((c) => c.offset).join(" ")));
    lesson.textContent = LESSONS[model.get("stage")];
    drawTensor();
    drawStorage();
    drawChoice();
  });
  model.on("change:element", drawChoice);
  watchWidth(picture, () => (fitRowLabels(), drawLinks()));
}

export default { render };

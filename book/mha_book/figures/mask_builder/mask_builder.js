const MAX_TOKENS = 12; // these two are the traits' limits in __init__.py
const MAX_DOCUMENTS = 4;
const PLAIN = { T: 8, S: 8, causal: true, window: 0, padding: 0, side: "left", documents: 1 };
const TRAITS = Object.keys(PLAIN);
const PRESETS = [
  ["Training", {}],
  ["Cached", { T: 3 }],
  ["Padded", { padding: 3 }],
  ["Packed", { documents: 3 }],
];

// Queries and keys are the last T and the last S tokens of one sequence. Positions
// count from the first key, so with T > S the first queries have negative ones.
const positionOf = ({ T, S }, i) => i + S - T;

function documentOf({ T, S, documents }, pos) {
  const tokens = Math.max(T, S);
  return Math.floor(((pos + tokens - S) * Math.min(documents, tokens)) / tokens);
}

// A cell shows the letter of the first rule here that hides it.
const RULES = [
  { letter: "F", name: "future", hides: (s, pos, j) => s.causal && j > pos },
  { letter: "P", name: "padding", hides: (s, _, j) => (s.side === "left" ? j < s.padding : j >= s.S - s.padding) },
  { letter: "D", name: "other document", hides: (s, pos, j) => documentOf(s, pos) !== documentOf(s, j) },
  { letter: "W", name: "outside the window", hides: (s, pos, j) => s.window > 0 && Math.abs(pos - j) >= s.window },
];

/** Each query's position, the rule that hides each key (if any), and its output. */
function rowsOf(s) {
  return range(s.T).map((i) => {
    const pos = positionOf(s, i);
    const hiddenBy = range(s.S).map((j) => RULES.find((rule) => rule.hides(s, pos, j)));
    // All scores are equal and key j holds j + 1, so the output is a plain mean.
    const values = range(s.S).filter((j) => !hiddenBy[j]).map((j) => j + 1);
    const out = values.reduce((sum, value) => sum + value / values.length, 0);
    return { pos, hiddenBy, seen: values.length, out };
  });
}

/** The Python that makes this mask, as [setup, call]. Together they run alone. */
function pythonFor(s) {
  const lines = [];
  const options = [];
  const masks = [];
  if (s.causal) options.push("causal=True");
  if (s.window && s.causal) options.push(`window=${s.window}`);
  if (s.window && !s.causal) {
    lines.push("# window= needs causal=True", "pos = torch.arange(S - T, S)", "gap = pos[:, None] - torch.arange(S)");
    lines.push(`near = gap.abs() < ${s.window}`);
    masks.push("near");
  }
  if (s.padding) {
    lines.push(`real = torch.arange(S) ${s.side === "left" ? ">=" : "< S -"} ${s.padding}`);
    options.push("key_mask=real");
  }
  if (s.documents > 1) {
    const tokens = Math.max(s.T, s.S);
    const ids = range(tokens).map((t) => documentOf(s, t - tokens + s.S));
    lines.push("doc = torch.tensor(", `    [${ids.join(", ")}]`, ")", "same = doc[-T:, None] == doc[-S:]");
    masks.push("same");
  }
  if (masks.length) options.push(`mask=${masks.join(" & ")}`);
  const setup = [
    "import torch",
    "from mha_lab import attention",
    "",
    `T, S = ${s.T}, ${s.S}`,
    "q = torch.zeros(T, 1)",
    "k = torch.zeros(S, 1)",
    "v = torch.arange(1.0, S + 1)[:, None]",
    "",
  ];
  const given = ["q, k, v", ...options];
  const call = options.length > 1 ? ["out = attention(", ...given.map((x) => `    ${x},`), ")"] : [`out = attention(${given.join(", ")})`];
  return [`${setup.join("\n")}\n`, [...lines, ...call].join("\n")];
}

function drawGrid(s, rows) {
  const hiddenText = (text) => html("span", { class: "mha-spoken" }, text);
  const cell = (rule, own) =>
    html("td", { class: own ? "mha-own" : null, "data-hidden-by": rule?.name ?? "" },
      html("span", { "aria-hidden": true }, rule?.letter ?? (own ? "●" : "")),
      hiddenText(rule ? `masked: ${rule.name}` : "may attend"));
  const head = html("tr", {},
    html("th", { scope: "col" }, axisLabel("S", "key")),
    range(s.S).map((j) => html("th", { scope: "col" }, axisLabel("S", String(j)))),
    html("th", { scope: "col", class: "mha-out" }, "out"));
  const body = rows.map(({ pos, hiddenBy, seen, out }, i) =>
    html("tr", { class: seen ? null : "mha-empty" },
      html("th", { scope: "row" }, axisLabel("T", `q${i}`)),
      hiddenBy.map((rule, j) => cell(rule, j === pos)),
      html("td", { class: "mha-out", "data-out": out }, seen ? fixed(out, 1) : ["0", hiddenText(", a fully masked row")])));
  const foot = html("tr", {},
    html("th", { scope: "row" }, "v"),
    range(s.S).map((j) => html("td", {}, String(j + 1))),
    html("td"));
  return html("table", { class: "mha-grid", style: `--keys:${s.S}`, "aria-label": "Which keys each query may attend to" },
    html("thead", {}, head), html("tbody", {}, body), html("tfoot", {}, foot));
}

function summarise(s, rows) {
  const seen = rows.reduce((sum, row) => sum + row.seen, 0);
  const empty = range(s.T).filter((i) => !rows[i].seen).map((i) => `q${i}`);
  const count = `${seen} of ${s.T * s.S} pairs may attend. `;
  if (!empty.length) return [count, "No row is fully masked."];
  const heading = `${empty.length === 1 ? "Fully masked row" : "Fully masked rows"}: ${empty.join(", ")}.`;
  return [count, html("b", { class: "mha-warning" }, heading), " A plain softmax gives NaN there; this call gives 0."];
}

function render({ model, el }) {
  const offAt = (off) => (value) => (value === off ? "off" : String(value));
  const presets = PRESETS.map(([name, changes]) => {
    const settings = { ...PLAIN, ...changes };
    return { settings, node: button(name, () => update(model, settings)) };
  });
  const swatch = (hiddenBy, mark, text) =>
    html("span", {}, html("span", { class: "mha-swatch", "data-hidden-by": hiddenBy, "aria-hidden": true }, mark), text);

  const grid = html("div");
  const summary = html("p", { class: "mha-summary", "aria-live": "polite" });
  const code = html("div", { class: "mha-code", role: "group", "aria-label": "The call that makes this mask" });
  frame(el, "masks", "Mask builder",
    html("div", { class: "mha-segments", role: "group", "aria-label": "Examples" }, presets.map(({ node }) => node)),
    html("div", { class: "mha-settings" },
      slider(model, "T", "Queries T", { min: 1, max: MAX_TOKENS }),
      slider(model, "S", "Keys S", { min: 1, max: MAX_TOKENS }),
      slider(model, "window", "Window", { max: MAX_TOKENS, format: offAt(0) }),
      slider(model, "documents", "Documents", { min: 1, max: MAX_DOCUMENTS }),
      slider(model, "padding", "Padding", { max: MAX_TOKENS, format: offAt(0) }),
      controls(choice(model, "side", "Pad on the", [["left", "left"], ["right", "right"]]), toggle(model, "causal", "Causal"))),
    html("div", { class: "mha-panels" },
      html("div", { class: "mha-picture" }, grid,
        html("p", { class: "mha-note mha-legend" },
          swatch("", "", "may attend"), swatch("", "●", "itself"), RULES.map(({ letter, name }) => swatch(name, letter, name))),
        summary),
      code));

  watch(model, TRAITS, () => {
    const s = Object.fromEntries(TRAITS.map((key) => [key, model.get(key)]));
    const rows = rowsOf(s);
    const [setup, call] = pythonFor(s);
    grid.replaceChildren(drawGrid(s, rows));
    summary.replaceChildren(...summarise(s, rows));
    code.replaceChildren(html("span", { class: "mha-setup" }, setup), call);
    for (const { settings, node } of presets) {
      node.setAttribute("aria-pressed", TRAITS.every((key) => settings[key] === s[key]));
    }
  });
}

export default { render };

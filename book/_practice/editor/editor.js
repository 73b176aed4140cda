// One editor: its code, its buttons and its verdict. The page's HTML has all the parts.

import { storage } from "../../mha_book/figures/storage.js";
import { CodeBox } from "./code.js";
import { asset, html, partsOf, reveal, say } from "./dom.js";
import * as python from "./python.js";

const WARNINGS = {
  blocked: "This browser's storage is blocked or full, so new work lasts only until you leave the page. Copy what you want to keep.",
  newer: "A newer edition of the book saved some of your work. Its records are left alone, and your changes to those are not saved.",
  damaged: "Some saved work was damaged, and starts afresh. The damaged records are kept in the browser's storage.",
};

export class Editor {
  running = false;

  /** `task()` gives the { exercise, template } to check. `onVerdict` may return a remark. */
  constructor(root, draft, task, onVerdict) {
    Object.assign(this, { root, draft, task, onVerdict });
    const parts = this.parts = partsOf(root);
    this.code = new CodeBox(parts.code, (text) => {
      draft.work(text);
      // By the time that there is something to check, Python has loaded.
      if (!this.warmed) python.warmUp(this.showLoading);
      this.warmed = true;
    });

    parts.check.onclick = () => this.check();
    parts.stop.onclick = () => python.stop("Stopped. Your code is as you left it.");
    parts.earlier.onchange = () => {
      draft.restore(Number(parts.earlier.value));
      this.clear();
    };
    root.addEventListener("keydown", (event) => {
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
        event.preventDefault();
        this.check();
      }
      // Sphinx would take "/" for its search box.
      if (event.target.isContentEditable) event.stopPropagation();
    });
    storage.watch(() => this.draw());
  }

  draw() {
    const { text, earlier } = this.draft.now;
    this.code.text = text;
    say(this.parts.warning, [python.obstacle(), storage.warning(WARNINGS)].filter(Boolean).join(" "));
    const option = (draft, value) =>
      html("option", { value }, `Draft ${value + 1}: ${draft.text.trimEnd().split("\n").length} lines${draft.passed ? ", passed" : ""}`);
    this.parts.earlier.replaceChildren(html("option", { value: "", disabled: true, selected: true }, "Earlier drafts"), ...earlier.map(option));
    this.parts.earlier.hidden = !earlier.length;
  }

  showLoading = (progress) => {
    const { loading, bar, amount } = this.parts;
    loading.hidden = !progress;
    if (!progress) return;
    const { loaded, total } = progress;
    if (loaded < total) bar.value = loaded / total;
    else bar.removeAttribute("value");
    const MB = (bytes) => (bytes / 1e6).toFixed(1);
    amount.textContent = loaded < total ? `Loading Python: ${MB(loaded)} of ${MB(total)} MB` : "Starting Python…";
  };

  clear() {
    this.parts.verdict.replaceChildren();
    this.parts.printed.replaceChildren();
    this.parts.output.hidden = true;
    delete this.root.dataset.status;
    this.code.mark(null);
  }

  async check() {
    const task = this.task();
    if (this.running || !task) return;
    const { parts } = this;
    const source = this.code.text;
    this.clear();
    this.setRunning(true);
    reveal(parts.verdict); // Ctrl-Enter in a tall editor would seem to do nothing
    // Drawing each piece of a flood as it came would hold up the verdict for seconds.
    let printed = "";
    const draw = () => {
      parts.output.hidden = !printed;
      say(parts.printed, printed);
    };
    const drawing = setInterval(draw, 200);
    const verdict = await python.check({ ...task, source }, { onPrint: (text) => (printed += text), onLoading: this.showLoading });
    clearInterval(drawing);
    draw();
    this.setRunning(false);
    if (verdict.status === "stopped") this.warmed = false; // so Python restarts while they fix it

    const remark = this.onVerdict(verdict, task, source);
    const notes = [...verdict.notes ?? [], remark].filter(Boolean).map((note) => html("p", { className: "mha-note" }, note));
    parts.verdict.replaceChildren(this.describe(verdict), ...notes);
    if (source === this.code.text) {
      await this.code.mark(verdict.line);
      if (this.root.getBoundingClientRect().top < innerHeight) reveal(parts.verdict);
    }
    this.root.dataset.status = verdict.status;
  }

  describe({ status, html: report, message, line }) {
    if (report) return inert(new DOMParser().parseFromString(report, "text/html").body.firstChild);
    if (status === "torch") {
      const advice = this.parts.torch.cloneNode(true).childNodes;
      return html("p", { className: "mha-problem" }, `Line ${line} needs PyTorch or Triton. `, ...advice);
    }
    return html(status === "error" ? "pre" : "p", { className: "mha-problem" }, message);
  }

  setRunning(running) {
    const { check, stop } = this.parts;
    this.running = running;
    check.textContent = running ? "Checking…" : "Check";
    check.setAttribute("aria-disabled", running);
    if (!running && document.activeElement === stop) check.focus();
    stop.hidden = !running;
  }
}

/** The grader names a chapter by its file, "chapter 3 (03_masks)". Here that is a link. */
const withLinks = (text) =>
  text.split(/(chapter \d+ \(\d\d_\w+\))/).map((piece, i) => {
    if (i % 2 === 0) return piece;
    const [name, file] = piece.slice(0, -1).split(" (");
    return html("a", { href: asset(`../../book/${file}.html`) }, name);
  });

/** A report's text and styles, and no more: it comes from where a reader's code ran. */
function inert(node) {
  if (node.nodeType === Node.TEXT_NODE) return withLinks(node.data);
  const tag = ["div", "pre", "code", "b", "strong"].includes(node.localName) ? node.localName : "span";
  const copy = html(tag, tag === "pre" ? { tabIndex: 0 } : {}, ...[...node.childNodes].flatMap(inert));
  const style = node.getAttribute?.("style") ?? "";
  if (!/url|image|\\/i.test(style)) copy.style.cssText = style;
  return copy;
}

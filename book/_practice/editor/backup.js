// Export and import: { format, version, records }, with the reader's progress by storage key.

import { faultOf, isProgress, kindOf, storage } from "../../mha_book/figures/storage.js";
import { counted, html, partsOf } from "./dom.js";

const FORMAT = "mha_lab.progress";
const VERSION = 1;
const MAX_BYTES = 20e6; // several times what a browser will store

/** The file's records, or an error that says what is wrong with it. */
function recordsIn(text) {
  if (!text.trim()) throw new Error("It is empty.");
  let file;
  try {
    file = JSON.parse(text);
  } catch (error) {
    if (text.includes(FORMAT)) throw new Error(`It is damaged or cut short (${error.message}). Export it again.`);
  }
  if (file?.format !== FORMAT) throw new Error("It is not a progress file. Choose one that Export made.");
  const newer = (what) => new Error(`A newer edition of the book wrote it (${what}). Import it into that edition.`);
  const damaged = (what) => new Error(`It is damaged: ${what}. Export it again.`);
  if (!Number.isInteger(file.version) || file.version < 1) throw damaged("“version” is not a version number");
  if (file.version > VERSION) throw newer(`version ${file.version}, and this page reads ${VERSION}`);
  if (file.records?.constructor !== Object) throw damaged("it has no “records”");
  for (const [key, record] of Object.entries(file.records)) {
    const fault = isProgress(key) ? faultOf(key, record) : "damaged";
    if (fault === "newer") throw newer(`“${key}” has version ${record.version}`);
    if (fault) throw damaged(`“${key.slice(0, 80)}” cannot be read`);
  }
  return Object.entries(file.records);
}

/** Ours, then those of theirs that differ from all of ours in this field. */
function joinBy(field, ours, theirs) {
  const seen = new Set(ours.map((item) => item[field]));
  return [...ours, ...theirs.filter((item) => !seen.has(item[field]) && seen.add(item[field]))];
}

const joinLists = (ours, theirs) => ({ ...ours, list: joinBy("at", ours.list, theirs.list).sort((x, y) => x.at - y.at) });

// For a record that is both here and in the file. What is here always stays.
const MERGE = {
  attempts: joinLists,
  interviews: joinLists,
  card: (ours) => ours,
  draft(ours, { text, seconds, helped, passed, earlier }) {
    const theirs = [...earlier, { text, seconds, helped, passed }].filter((draft) => draft.text !== ours.text);
    return { ...ours, earlier: joinBy("text", ours.earlier, theirs) };
  },
};

function importRecords(records) {
  const tally = { added: 0, unsaved: 0, draft: 0, card: 0 };
  for (const [key, theirs] of records) {
    const [ours, kind] = [storage.read(key), kindOf(key)];
    const merged = ours ? MERGE[kind](ours, theirs) : theirs;
    if (ours && kind === "card" && JSON.stringify(ours) !== JSON.stringify(theirs)) tally.card++;
    if (JSON.stringify(merged) === JSON.stringify(ours)) continue;
    if (ours && kind === "draft") tally.draft++;
    tally[storage.write(key, merged) ? "added" : "unsaved"]++;
  }
  return [
    `Imported ${counted(tally.added, "record")} with something new.`,
    tally.draft && `For ${counted(tally.draft, "exercise")} you had a draft here, so the file's is under “Earlier drafts”.`,
    tally.card && `For ${counted(tally.card, "flash card")} you had another rating here, which stays.`,
    tally.unsaved && `${counted(tally.unsaved, "record")} could not be stored in this browser, so keep the file.`,
  ].filter(Boolean).join(" ");
}

function exportRecords() {
  const all = storage.keys().filter(isProgress).map((key) => [key, storage.read(key)]);
  const whole = all.filter(([, record]) => record);
  const text = JSON.stringify({ format: FORMAT, version: VERSION, records: Object.fromEntries(whole) }, null, 1);
  const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  html("a", { href, download: `attention-progress-${new Date().toISOString().slice(0, 10)}.json` }).click();
  const left = all.length - whole.length;
  return `Exported ${counted(whole.length, "record")}.${left ? ` Left out, as damaged or from a newer edition: ${left}.` : ""}`;
}

export function mountBackup(root) {
  const parts = partsOf(root);
  parts.export.onclick = () => (parts.outcome.textContent = exportRecords());
  parts.import.onclick = () => parts.file.click();
  parts.file.onchange = async () => {
    const [file] = parts.file.files;
    if (!file) return;
    try {
      if (file.size > MAX_BYTES) throw new Error("It is far too large to be a progress file.");
      parts.outcome.textContent = importRecords(recordsIn(await file.text())); // text() drops a BOM
    } catch (error) {
      parts.outcome.textContent = `Nothing was imported from ${file.name}. ${error.message}`;
    }
    parts.file.value = ""; // or choosing the same file again does nothing
  };
}

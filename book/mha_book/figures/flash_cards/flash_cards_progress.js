
// What the browser remembers about each card: { version, rating, streak, due, misses }.
//
// Each card has a storage key of its own. So two tabs cannot overwrite each other's
// ratings of other cards, damage costs one card, and a removed card's record is
// never touched.

const VERSION = 2;
const PREFIX = "mha_lab.card.";
const SET_ASIDE = "mha_lab.unreadable.";
const HOURS_AWAY = [8, 24, 72, 168]; // after a card is known once, twice, ... in a row

// Each use of "Forget progress" leaves { version, at, records: { id: record } }.
const FORGOTTEN = "mha_lab.forgotten.";
const FORGOTTEN_VERSION = 1;
const UNDO_LASTS = 7 * 24 * 3600e3;

function readJson(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

/** Stored text as { record }, or as { fault: "newer" } or { fault: "damaged" }. */
function readRecord(text) {
  if (text === null) return {};
  let record = readJson(text);
  if (record?.version > VERSION) return { fault: "newer" };
  // Version 1 counted no misses, so the only one that it can show is its last rating.
  if (record?.version === 1) record = { ...record, version: 2, misses: Number(record.rating === "missed") };
  const whole =
    record?.version === VERSION &&
    ["missed", "shaky", "known"].includes(record.rating) &&
    [record.streak, record.misses].every((count) => Number.isInteger(count) && count >= 0) &&
    Number.isFinite(record.due);
  return whole ? { record } : { fault: "damaged" };
}

/** The record after a rating. Knowing a card before it is due earns no longer rest. */
function afterRating(old, rating, now) {
  const misses = (old?.misses ?? 0) + Number(rating === "missed");
  if (rating !== "known") return { version: VERSION, rating, streak: 0, due: now, misses };
  if (old?.rating === "known" && old.due > now) return old;
  const streak = (old?.streak ?? 0) + 1;
  const hours = HOURS_AWAY[Math.min(streak, HOURS_AWAY.length) - 1];
  return { version: VERSION, rating, streak, due: now + hours * 3600e3, misses };
}

/** localStorage, except that what cannot be saved lasts until the page closes. */
class CardStorage {
  unsaved = new Map();
  blocked = false;

  /** Run `action` on localStorage, which can throw even on being named. */
  attempt(action) {
    try {
      return action(localStorage);
    } catch {
      this.blocked = true;
      return null;
    }
  }

  saved(key) {
    return this.attempt((storage) => storage.getItem(key));
  }

  read(key) {
    return this.unsaved.has(key) ? this.unsaved.get(key) : this.saved(key);
  }

  keys() {
    return [...new Set([...(this.attempt(Object.keys) ?? []), ...this.unsaved.keys()])];
  }

  /** Set a key, or with null remove it. Returns whether the change was saved. */
  write(key, text, save = true) {
    this.unsaved.set(key, text);
    if (!save) return false;
    this.attempt((storage) => {
      if (text === null) storage.removeItem(key);
      else storage.setItem(key, text);
      this.unsaved.delete(key);
    });
    return !this.unsaved.has(key);
  }
}

class Progress {
  storage = new CardStorage();
  setAside = false;

  fault(id) {
    return readRecord(this.storage.saved(PREFIX + id)).fault;
  }

  get(id) {
    return readRecord(this.storage.read(PREFIX + id)).record;
  }

  /** Store a record, but never over one that cannot be read and has no copy. */
  put(id, record) {
    const fault = this.fault(id);
    const copied = fault === "damaged" && this.storage.write(`${SET_ASIDE}${id}.${Date.now()}`, this.storage.saved(PREFIX + id));
    this.setAside ||= copied;
    return this.storage.write(PREFIX + id, JSON.stringify(record), !fault || copied);
  }

  rate(id, rating) {
    this.put(id, afterRating(this.get(id), rating, Date.now()));
  }

  /** Each forgetting that is still stored, the latest first. */
  forgettings() {
    const keys = this.storage.keys().filter((key) => key.startsWith(FORGOTTEN));
    const all = keys.map((key) => ({ ...readJson(this.storage.read(key)), key }));
    const readable = all.filter(({ version, at, records }) => version === FORGOTTEN_VERSION && Number.isFinite(at) && records);
    return readable.sort((left, right) => right.at - left.at);
  }

  expire() {
    for (const { key, at } of this.forgettings()) if (Date.now() - at > UNDO_LASTS) this.storage.write(key, null);
  }

  forget(ids) {
    const rated = ids.filter((id) => this.get(id));
    if (!rated.length) return;
    const records = Object.fromEntries(rated.map((id) => [id, this.get(id)]));
    const at = Math.max(Date.now(), (this.forgettings()[0]?.at ?? 0) + 1);
    const copied = this.storage.write(FORGOTTEN + at, JSON.stringify({ version: FORGOTTEN_VERSION, at, records }));
    for (const id of rated) this.storage.write(PREFIX + id, null, copied && !this.fault(id));
  }

  /** Take back the latest forgetting. A card that was rated since keeps that rating. */
  undo() {
    const [latest] = this.forgettings();
    if (!latest) return;
    const saved = Object.entries(latest.records).map(([id, copy]) => {
      const [old, since] = [readRecord(JSON.stringify(copy)).record, this.get(id)];
      return old && this.put(id, since ? { ...since, misses: since.misses + old.misses } : old);
    });
    this.storage.write(latest.key, null, saved.every(Boolean));
  }

  /** What the reader should be told about the storage of these cards, if anything. */
  warning(ids) {
    const faults = new Set(ids.map((id) => this.fault(id)));
    return [
      this.storage.blocked && "This browser's storage is blocked or full, so changes last only until you leave the page.",
      faults.has("newer") && "A newer edition of the book saved some of these cards. Its records are left alone, and your ratings of those cards here are not saved.",
      (faults.has("damaged") || this.setAside) && "Some saved progress was damaged, so those cards start afresh. The damaged records are kept in the browser's storage.",
    ].filter(Boolean).join(" ");
  }
}

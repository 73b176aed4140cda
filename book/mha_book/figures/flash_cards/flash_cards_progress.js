// Each card's rating and rest, and the undoing of "Forget progress".
//
// Each card has a record of its own (see storage.js). So two tabs cannot overwrite each
// other's ratings of other cards, and a removed card's record is never touched.

const HOURS_AWAY = [8, 24, 72, 168]; // after a card is known once, twice, ... in a row
const UNDO_LASTS = 7 * 24 * 3600e3;
const WARNINGS = {
  blocked: "This browser's storage is blocked or full, so changes last only until you leave the page.",
  newer: "A newer edition of the book saved some of these cards. Its records are left alone, and your ratings of those cards here are not saved.",
  damaged: "Some saved progress was damaged, so those cards start afresh. The damaged records are kept in the browser's storage.",
};

const cardKey = (id) => `card.${id}`;

/** Version 1 counted no misses, so the only one that it can show is its last rating. */
const migrated = (record) =>
  record?.version === 1 ? { ...record, version: 2, misses: Number(record.rating === "missed") } : record;

/** The record after a rating. Knowing a card before it is due earns no longer rest. */
function afterRating(old, rating, now) {
  const misses = (old?.misses ?? 0) + Number(rating === "missed");
  if (rating !== "known") return { rating, streak: 0, due: now, misses };
  if (old?.rating === "known" && old.due > now) return old;
  const streak = (old?.streak ?? 0) + 1;
  const hours = HOURS_AWAY[Math.min(streak, HOURS_AWAY.length) - 1];
  return { rating, streak, due: now + hours * 3600e3, misses };
}

class Progress {
  get(id) {
    return migrated(storage.read(cardKey(id)));
  }

  rate(id, rating) {
    storage.write(cardKey(id), afterRating(this.get(id), rating, Date.now()));
  }

  /** Each forgetting that is still stored, the latest first. */
  forgettings() {
    const keys = storage.keys().filter((key) => kindOf(key) === "forgotten" && storage.read(key));
    return keys.map((key) => ({ ...storage.read(key), key })).sort((left, right) => right.at - left.at);
  }

  expire() {
    for (const { key, at } of this.forgettings()) if (Date.now() - at > UNDO_LASTS) storage.remove(key);
  }

  forget(ids) {
    const rated = ids.filter((id) => this.get(id));
    if (!rated.length) return;
    const records = Object.fromEntries(rated.map((id) => [id, this.get(id)]));
    const at = Math.max(Date.now(), (this.forgettings()[0]?.at ?? 0) + 1);
    const copied = storage.write(`forgotten.${at}`, { at, records });
    for (const id of rated) storage.remove(cardKey(id), { forGood: copied });
  }

  /** Take back the latest forgetting. A card that was rated since keeps that rating. */
  undo() {
    const [latest] = this.forgettings();
    if (!latest) return;
    const saved = Object.entries(latest.records).map(([id, copy]) => {
      if (faultOf(cardKey(id), copy)) return false;
      const [old, since] = [migrated(copy), this.get(id)];
      return storage.write(cardKey(id), since ? { ...since, misses: since.misses + old.misses } : old);
    });
    storage.remove(latest.key, { forGood: saved.every(Boolean) });
  }

  /** What the reader should be told about the storage of these cards, if anything. */
  warning(ids) {
    for (const id of ids) this.get(id); // a fault is found by reading
    return storage.warning(WARNINGS);
  }
}

// The turns as they are being corrected, with their history. A turn is {start, end, speaker}, and is
// never changed: an edit takes some turns out and puts others in.

export const MIN_SECONDS = 0.01;
const MAX_HISTORY_STORED = 200;

export const rows = (turns) => turns.map(({ start, end, speaker }) => [start, end, speaker]);
const fromRows = (rows) => rows.map(([start, end, speaker]) => ({ start, end, speaker }));
const keyOf = ({ start, end, speaker }) => `${start} ${end} ${speaker}`;
const inOrder = (a, b) => a.start - b.start || a.end - b.end || (a.speaker < b.speaker ? -1 : 1);
const rounded = (seconds) => Math.round(seconds * 1000) / 1000;
const exact = (turn) => ({ ...turn, start: rounded(turn.start), end: rounded(turn.end) });

export class Edits {
  /** `file` is the server's account of the file. A draft that the browser kept goes on top of it. */
  constructor(file, onChange) {
    this.key = file.key;
    this.onChange = onChange;
    this.markSaved(file.version, fromRows(file.turns).map(exact).sort(inOrder));
    Object.assign(this, { turns: this.saved, done: [], undone: [], speakers: [] });

    // The tab's own draft comes first, since another tab may have made other edits.
    const draft = JSON.parse(sessionStorage.getItem(this.key) ?? localStorage.getItem(this.key));
    if (draft && (draft.isUnsaved || draft.version === file.version)) {
      const { turns, done, undone, speakers } = draft;
      Object.assign(this, { turns, done, undone, speakers });
      if (this.isUnsaved) this.version = draft.version;
    }
    this.listSpeakers();
  }

  get isUnsaved() {
    return this.turns.map(keyOf).join("\n") !== this.savedKeys;
  }

  markSaved(version, turns) {
    Object.assign(this, { version, saved: turns, savedKeys: turns.map(keyOf).join("\n") });
  }

  /** Go over to the file's turns. That can be undone, as any edit can. */
  adopt(file) {
    this.markSaved(file.version, fromRows(file.turns).map(exact).sort(inOrder));
    this.record({ removed: this.turns, added: this.saved });
  }

  /** One edit. A speaker's turns that come to overlap are joined. Gives the first turn put in. */
  replace(removed, added, speakers = this.speakers) {
    const gone = new Set(removed);
    const fresh = added.map(exact);
    const all = [...this.turns.filter((turn) => !gone.has(turn)), ...fresh].sort(inOrder);
    const kept = new Set(fresh);
    const latest = new Map();
    for (const turn of all) {
      const before = latest.get(turn.speaker);
      if (before && turn.start < before.end && (kept.has(before) || kept.has(turn))) {
        const joined = { ...before, end: Math.max(before.end, turn.end) };
        for (const part of [before, turn]) kept.delete(part) || gone.add(part);
        kept.add(joined);
        latest.set(turn.speaker, joined);
      } else if (!before || turn.end > before.end) {
        latest.set(turn.speaker, turn);
      }
    }
    this.record({ removed: [...gone], added: [...kept] }, speakers);
    const [first] = fresh;
    const holds = (turn) => turn.speaker === first.speaker && turn.start <= first.start && turn.end >= first.end;
    return first && [...kept].find(holds);
  }

  /** A name that is taken merges the two. */
  rename(old, speaker) {
    const own = this.turns.filter((turn) => turn.speaker === old);
    const isTaken = this.speakers.includes(speaker);
    const order = this.speakers.map((name) => (name === old && !isTaken ? speaker : name));
    this.replace(own, own.map((turn) => ({ ...turn, speaker })), order);
  }

  newSpeaker() {
    for (let n = this.speakers.length + 1; ; n++) {
      if (!this.speakers.includes(`speaker_${n}`)) return `speaker_${n}`;
    }
  }

  /** These two give the turns that came back. */
  undo() { return this.reverse(this.done, this.undone); }
  redo() { return this.reverse(this.undone, this.done); }

  /** Whether the browser took the draft. */
  store() {
    const { version, turns, speakers, isUnsaved } = this;
    for (const count of [MAX_HISTORY_STORED, 0]) {
      const [done, undone] = [this.done, this.undone].map((edits) => edits.slice(Math.max(edits.length - count, 0)));
      const draft = JSON.stringify({ version, turns, speakers, isUnsaved, done, undone });
      try {
        sessionStorage.setItem(this.key, draft);
        if (isUnsaved) localStorage.setItem(this.key, draft);
        else localStorage.removeItem(this.key);
        return true;
      } catch {
        continue; // It is full, and the history matters less than the turns.
      }
    }
    return false;
  }

  record(edit, speakers = this.speakers) {
    this.done.push({ ...edit, speakers: this.speakers });
    this.undone = [];
    this.apply({ ...edit, speakers });
  }

  reverse(from, to) {
    if (!from.length) return [];
    const { removed, added, speakers } = from.pop();
    to.push({ removed: added, added: removed, speakers: this.speakers });
    this.apply({ removed: added, added: removed, speakers });
    return removed;
  }

  /** By value, since a reload makes new objects of a turn and of its copy in the history. */
  apply({ removed, added, speakers }) {
    const counts = new Map();
    for (const key of removed.map(keyOf)) counts.set(key, (counts.get(key) ?? 0) + 1);
    const stays = (turn) => !counts.get(keyOf(turn)) || !counts.set(keyOf(turn), counts.get(keyOf(turn)) - 1);
    this.turns = [...this.turns.filter(stays), ...added].sort(inOrder);
    this.speakers = speakers;
    this.listSpeakers();
    this.onChange();
  }

  /** Lanes keep their order, whatever is edited. */
  listSpeakers() {
    const present = new Set(this.turns.map((turn) => turn.speaker));
    this.speakers = [...new Set([...this.speakers.filter((name) => present.has(name)), ...present])];
  }
}

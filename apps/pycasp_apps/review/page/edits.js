// The turns as they are being corrected, with their history. A turn is {start, end, speaker}, and is
// never changed: an edit takes some turns out and puts others in. The corrected words are in the
// same history, as a text for each word's id.
//
// The browser keeps one draft of each file, which all its tabs share. So a tab never has edits that
// another could write over.

export const MIN_SECONDS = 0.01;
const MAX_HISTORY_STORED = 200;

export const rows = (turns) => turns.map(({ start, end, speaker }) => [start, end, speaker]);
const fromRows = (rows) => rows.map(([start, end, speaker]) => ({ start, end, speaker }));
export const keyOf = ({ start, end, speaker }) => `${start} ${end} ${speaker}`;
const inOrder = (a, b) => a.start - b.start || a.end - b.end || (a.speaker < b.speaker ? -1 : 1);
const rounded = (seconds) => Math.round(seconds * 1000) / 1000;
const exact = (turn) => ({ ...turn, start: rounded(turn.start), end: rounded(turn.end) });

/** Delete other recordings' saved drafts, which hold only a history and would fill the storage. */
function forgetSavedDrafts(own) {
  try {
    for (const key of Object.keys(localStorage)) {
      const isDraft = key !== own && /^[0-9a-f]{32}$/.test(key);
      if (isDraft && JSON.parse(localStorage.getItem(key)).isUnsaved === false) localStorage.removeItem(key);
    }
  } catch {
    // The browser is set to keep nothing.
  }
}

export class Edits {
  /** `file` is the server's account of the file. A draft that the browser kept goes on top of it. */
  constructor(file, onChange) {
    Object.assign(this, { key: file.key, onChange, done: [], undone: [], speakers: [], isStored: true, words: {}, savedWords: {} });
    this.markSaved(file, fromRows(file.turns).sort(inOrder));
    Object.assign(this, { turns: this.saved, isAnnotated: file.isAnnotated });

    forgetSavedDrafts(this.key);
    const draft = this.newDraft();
    if (draft && (draft.isUnsaved || draft.version === file.version)) {
      const { turns, done, undone, speakers, words = {}, savedWords = {} } = draft;
      Object.assign(this, { turns, done, undone, speakers, words, savedWords });
      if (draft.version === file.version) this.markSaved({ ...file, ...draft }, draft.saved ?? this.saved);
      else if (this.isUnsaved) this.version = draft.version;
    }
    this.listSpeakers();
  }

  get isUnsaved() {
    const hasNewWords = Object.keys({ ...this.words, ...this.savedWords }).some((id) => this.words[id] !== this.savedWords[id]);
    return hasNewWords || this.turns.map(keyOf).join("\n") !== this.savedKeys;
  }

  /** `file` is where these turns lie. `written` lets the server know a version as our own. */
  markSaved({ version, written, file }, turns) {
    Object.assign(this, { version, written, file, saved: turns, savedKeys: turns.map(keyOf).join("\n") });
  }

  /** Replace the turns with the file's. That can be undone, as any edit can. */
  adopt(file) {
    this.markSaved(file, fromRows(file.turns).sort(inOrder));
    this.isAnnotated = file.isAnnotated;
    this.record({ removed: this.turns, added: this.saved });
  }

  /** Apply the edits that another tab has made, and return whether there were any. */
  follow() {
    const draft = this.isStored && this.newDraft();
    if (!draft?.saved) return false;
    const { turns, done, undone, speakers, isAnnotated, words = {}, savedWords = {} } = draft;
    Object.assign(this, { turns, done, undone, speakers, isAnnotated, words, savedWords });
    this.markSaved(draft, draft.saved);
    return true;
  }

  /** The browser's draft, unless this tab has seen it. */
  newDraft() {
    try {
      const text = localStorage.getItem(this.key);
      return text === this.draft ? null : JSON.parse((this.draft = text));
    } catch {
      return null; // The browser is set to keep nothing.
    }
  }

  /**
   * One edit, which gives the first turn put in. A speaker's turns that come to overlap are joined,
   * unless each has its own words in the file.
   */
  replace(removed, added, speakers = this.speakers) {
    const [gone, present] = [new Set(removed), new Set(this.turns)];
    if (!removed.every((turn) => present.has(turn))) throw new Error("Only a present turn can be edited.");
    const fresh = added.map(exact);
    const all = [...this.turns.filter((turn) => !gone.has(turn)), ...fresh].sort(inOrder);
    const kept = new Set(fresh);
    const latest = new Map();
    for (const turn of this.isAnnotated ? [] : all) {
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

  /** Renaming a speaker to a name that is already in use merges the two speakers. */
  rename(old, speaker) {
    const own = this.turns.filter((turn) => turn.speaker === old);
    const isTaken = this.speakers.includes(speaker);
    const order = this.speakers.map((name) => (name === old && !isTaken ? speaker : name));
    this.replace(own, own.map((turn) => ({ ...turn, speaker })), order);
  }

  /** One edit, which gives each of these [id, text] words its new text. */
  correct(texts) {
    if (texts.length) this.record({ removed: [], added: [], texts: texts.map(([id, text]) => [id, this.words[id] ?? null, text]) });
  }

  newSpeaker() {
    for (let n = this.speakers.length + 1; ; n++) {
      if (!this.speakers.includes(`speaker_${n}`)) return `speaker_${n}`;
    }
  }

  /** `undo` and `redo` return the turns that they restored. */
  undo() { return this.reverse(this.done, this.undone); }
  redo() { return this.reverse(this.undone, this.done); }

  /** Sets `isStored`, which is whether the browser took the draft. */
  store() {
    const { version, written, file, saved, turns, speakers, isUnsaved, isAnnotated, words, savedWords } = this;
    const state = { version, written, file, saved, turns, speakers, isUnsaved, isAnnotated, words, savedWords };
    // If the browser is full, the history matters less than the turns.
    this.isStored = [MAX_HISTORY_STORED, 10, 0].some((count) => {
      const [done, undone] = [this.done, this.undone].map((edits) => edits.slice(Math.max(edits.length - count, 0)));
      const draft = JSON.stringify({ ...state, done, undone });
      try {
        localStorage.setItem(this.key, draft);
        return Boolean((this.draft = draft));
      } catch {
        return false;
      }
    });
  }

  record(edit, speakers = this.speakers) {
    this.done.push({ ...edit, speakers: this.speakers });
    this.undone = [];
    this.apply({ ...edit, speakers });
  }

  reverse(from, to) {
    if (!from.length) return [];
    const { removed, added, speakers, texts = [] } = from.pop();
    const edit = { removed: added, added: removed, texts: texts.map(([id, before, after]) => [id, after, before]) };
    to.push({ ...edit, speakers: this.speakers });
    this.apply({ ...edit, speakers });
    return removed;
  }

  /** Turns are compared by value, since after a reload the history holds copies of them. */
  apply({ removed, added, speakers, texts = [] }) {
    const words = [...Object.entries(this.words), ...texts.map(([id, , text]) => [id, text])];
    this.words = Object.fromEntries([...new Map(words)].filter(([, text]) => text !== null));
    const counts = new Map();
    for (const key of removed.map(keyOf)) counts.set(key, (counts.get(key) ?? 0) + 1);
    const stays = (turn) => !counts.get(keyOf(turn)) || !counts.set(keyOf(turn), counts.get(keyOf(turn)) - 1);
    if (removed.length || added.length) this.turns = [...this.turns.filter(stays), ...added].sort(inOrder);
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

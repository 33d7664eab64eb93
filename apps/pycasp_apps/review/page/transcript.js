// The transcript, whose words can be corrected. The server gives them to the speakers, just as
// `pycasp convert` will. A word is {id, start, end, text, probability}, and its text has its space.

import { byId, clock, colour, element, field, report, request } from "./common.js";
import { rows } from "./edits.js";

const DEBOUNCE_MS = 150; // A run of edits costs one request.
const PARAGRAPH_WORDS = 100; // After so many, a turn begins a new paragraph at its next sentence.
const DOUBTFUL = 0.5;

export class Transcript {
  /** `onPlay` is given a word to play from, and `onLeave` is called when typing ends. */
  constructor(words, edits, { onPlay, onLeave }) {
    Object.assign(this, { edits, onPlay, onLeave, box: byId("transcript"), paragraphs: new Map(), current: null });
    this.words = words.map(([id, start, end, text, probability], index) => ({ id, start, end, text, probability, index }));
    this.inTime = this.words.toSorted((a, b) => a.start - b.start);
    this.byId = new Map(this.words.map((word) => [word.id, word]));
    this.shown = {}; // The corrections that are on the page.
    byId("words").hidden = false;
    this.box.addEventListener("click", ({ target: { word } }) => {
      if (word && word === this.clicked) this.edit(word);
      else if (word) onPlay((this.clicked = word));
    });
  }

  textOf(word) {
    return this.edits.words[word.id] ?? word.text;
  }

  isDoubtful(word) {
    return (word.probability ?? 1) < DOUBTFUL && !(word.id in this.edits.words);
  }

  /** Corrections show at once, and speakers when the server has answered. */
  update() {
    const { key, turns, speakers, words } = this.edits;
    const changed = Object.keys({ ...this.shown, ...words }).filter((id) => this.shown[id] !== words[id]);
    this.shown = words;
    for (const id of changed) if (this.byId.get(id)?.span) this.show(this.byId.get(id));
    if (turns === this.turns) return;
    this.turns = turns;
    clearTimeout(this.timer);
    const timer = setTimeout(async () => {
      try {
        const names = await request("POST", "transcript", { key, turns: rows(turns) });
        if (names.length !== this.words.length) throw new Error("The transcript has been changed by something else. Reload the page.");
        report("transcript");
        if (this.timer === timer) this.draw(names, speakers);
      } catch (error) {
        this.turns = null;
        report("transcript", error);
      }
    }, this.paragraphs.size ? DEBOUNCE_MS : 0);
    this.timer = timer;
  }

  show(word) {
    const text = this.textOf(word);
    word.span.textContent = text.trim();
    word.span.classList.toggle("doubtful", this.isDoubtful(word));
    word.span.classList.toggle("corrected", text !== word.text);
  }

  /** Only the paragraphs that have changed are made again, since three hours have 30,000 words. */
  draw(names, speakers) {
    const runs = [];
    for (const word of this.words) {
      const run = runs.at(-1);
      word.speaker = names[word.index];
      const isFull = run?.length > PARAGRAPH_WORDS && /[.?!。？！]\W*$/u.test(run.at(-1).text);
      if (!run || isFull || run[0].speaker !== word.speaker) runs.push([word]);
      else run.push(word);
    }
    const paragraphs = new Map();
    for (const run of runs) {
      const [{ index, speaker }] = run;
      const key = `${index} ${run.length}`;
      const paragraph = this.paragraphs.get(key) ?? this.newParagraph(run);
      paragraphs.set(key, paragraph);
      if (paragraph.firstChild.textContent !== (speaker ?? "")) paragraph.firstChild.textContent = speaker ?? "";
      paragraph.style.setProperty("--colour", colour(speakers.indexOf(speaker)));
    }
    for (const [key, paragraph] of this.paragraphs) if (!paragraphs.has(key)) paragraph.remove();
    let next = this.box.firstChild;
    for (const paragraph of paragraphs.values()) {
      if (paragraph === next) next = next.nextSibling;
      else this.box.insertBefore(paragraph, next);
    }
    this.paragraphs = paragraphs;
    this.mark(this.current, true);
  }

  newParagraph(run) {
    const [paragraph, text] = [element("p"), element("div", "", { dir: "auto" })];
    paragraph.append(element("b"), element("time", clock(run[0].start)), text);
    for (const word of run) {
      if (this.typing?.word === word) this.typing.blur();
      word.span = element("span", "", { word });
      // A script without spaces has none between its words.
      text.append(/^\s/.test(word.text) || /^[\0-\u0dff]/.test(word.text) ? " " : "", word.span);
      this.show(word);
    }
    return paragraph;
  }

  /** Keep a word marked while the sound around it plays. With none, the mark follows the sound. */
  pin(word) {
    this.pinned = word;
    if (word) this.mark(word);
  }

  follow(seconds) {
    if (this.pinned) return;
    let [low, high] = [0, this.inTime.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (this.inTime[middle].start <= seconds + 0.002) low = middle + 1;
      else high = middle;
    }
    const word = this.inTime[low - 1] ?? null;
    if (word?.start !== this.current?.start) this.mark(word);
  }

  mark(word, isRedrawn = false) {
    if (isRedrawn && (!word || word.span.classList.contains("now"))) return;
    this.current?.span?.classList.remove("now");
    this.current = word;
    word?.span?.classList.add("now");
    if (word?.span && !this.typing) this.reveal(word);
  }

  reveal({ span }) {
    const [own, box] = [span.getBoundingClientRect(), this.box.getBoundingClientRect()];
    if (own.top < box.top || own.bottom > box.bottom - 24) this.box.scrollTop += own.top - box.top - 50;
  }

  /** Type over a word. Several words may take its place, or none. Tab goes on to the next. */
  edit(word = this.current ?? this.words[0]) {
    if (!word?.span) return;
    this.typing?.blur();
    const input = element("input", "", { word, dir: "auto", ariaLabel: "Correct this word", autocapitalize: "off" });
    const fit = () => (input.style.width = `${input.value.length + 3}ch`);
    field(input, (typed) => this.edits.correct([[word.id, this.withSpace(word, typed)]]));
    input.show(this.textOf(word).trim());
    input.addEventListener("input", fit);
    input.addEventListener("blur", () => {
      this.typing = this.clicked = null;
      word.span.hidden = false;
      setTimeout(() => input.remove()); // It cannot be removed during its own blur.
      input.hidden = true;
    });
    input.addEventListener("keydown", (event) => {
      if (event.key !== "Tab") return;
      event.preventDefault();
      const next = this.words[word.index + (event.shiftKey ? -1 : 1)];
      if (next) this.edit(next);
      else this.onLeave();
    });
    fit();
    this.reveal(word);
    word.span.after((this.typing = input));
    word.span.hidden = true;
    input.focus({ preventScroll: true });
    input.select();
  }

  withSpace(word, typed) {
    const text = typed.replace(/[\p{Cc}\p{Cs}\s]+/gu, " ").trim();
    return text && word.text.match(/^\s*/)[0] + text;
  }

  /** Each place where the text is found, as the words that it touches and their text around it. */
  matches(wanted) {
    const texts = this.words.map((word) => this.textOf(word));
    const spaced = texts.map((text, index) => (index && /^[!-\u0dff]/.test(text) ? ` ${text}` : text));
    const starts = [0];
    for (const text of spaced) starts.push(starts.at(-1) + text.length);
    const whole = spaced.join("");
    const escaped = wanted.trim().replace(/[$()*+./?[\\\]^{|}]/g, "\\$&").replace(/['’]/g, "['’]").replace(/\s+/g, "\\s+");
    // Only whole words match, so that replacing "Ann" leaves "planning" alone.
    const letter = "[[\\p{L}\\p{N}]--[\\u0e00-\\u{3ffff}]]";
    const pattern = new RegExp(`(?<!${letter})${escaped}(?!${letter})`, "giv");
    let first = 0;
    return [...(escaped ? whole.matchAll(pattern) : [])].map(({ index, 0: found }) => {
      while (starts[first + 1] <= index) first++;
      let last = first;
      while (starts[last + 1] < index + found.length) last++;
      const words = this.words.slice(first, last + 1);
      return { words, from: index - starts[first + 1], to: index + found.length - starts[last + 1] };
    });
  }

  /** One edit. A match's places count back from the ends of its first and last words. */
  replace(matches, typed) {
    const texts = new Map();
    for (const { words, from, to } of matches) {
      const [first, last] = [words[0], words.at(-1)];
      const now = (word) => texts.get(word.id) ?? this.textOf(word);
      const [before, after] = [now(first).slice(0, from), to ? now(last).slice(to) : ""];
      for (const word of words) texts.set(word.id, "");
      if (first === last) texts.set(first.id, before + typed + after);
      else texts.set(first.id, before + typed + (/^\s|^$/.test(after) ? "" : after)).set(last.id, /^\s/.test(after) ? after : "");
    }
    this.edits.correct([...texts].map(([id, text]) => [id, this.withSpace(this.byId.get(id), text)]));
  }
}

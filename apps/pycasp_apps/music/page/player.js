// The queue and the player, with the system's media keys.

import { get, lookUp } from "./api.js";
import { clock, showCover, titlesOf } from "./list.js";

const RESTART_SECONDS = 3; // Later in a song than this, Previous goes to its start.
const MAX_QUEUED = 1000;
const MAX_UNDONE = 8;
export const SKIP_SECONDS = 10;

// A queued song's `trouble`, if it has any.
export const REMOVED = "It is no longer in the library.";
const GONE = "Its file has gone.";
const DAMAGED = "Its file cannot be played.";

const $ = (id) => document.getElementById(id);
const audio = $("player");

// It says "change" whenever the queue, the place in it or the playing has changed.
export const player = new (class extends EventTarget {
  queue = [];
  place = 0;
  earlier = []; // The queues that Undo brings back, with the latest last.
  #isEdited = false; // Whether the listener has added to this queue, or taken from it.
  #isWanted = false; // Whether the listener wants sound, even while none can be had.
  #isConverted = false;
  #lostAt = null; // The second at which the server or the library went away.

  constructor() {
    super();
    const kept = JSON.parse(sessionStorage.getItem("queue"));
    if (kept) {
      this.earlier = kept.earlier ?? [];
      this.#restore(kept);
    }
    addEventListener("pagehide", () => sessionStorage.setItem("queue", JSON.stringify({ ...this.#state, earlier: this.earlier })));
    audio.onplay = audio.onpause = () => this.#changed();
    audio.ontimeupdate = audio.ondurationchange = () => this.#showTime();
    audio.onloadeddata = () => this.#setTrouble(undefined);
    audio.onended = () => this.#goOn();
    audio.onerror = () => this.#recover();
    $("toggle").onclick = () => this.toggle();
    $("next").onclick = () => this.next();
    $("previous").onclick = () => this.previous();
    $("seek").oninput = ({ target }) => (audio.currentTime = target.valueAsNumber);
    $("volume").oninput = ({ target }) => (audio.volume = target.valueAsNumber);
    for (const [action, handler] of Object.entries({
      play: () => this.#want(true),
      pause: () => this.#want(false),
      nexttrack: () => this.next(),
      previoustrack: () => this.previous(),
      seekto: ({ seekTime }) => (audio.currentTime = seekTime),
      seekforward: () => this.skip(SKIP_SECONDS),
      seekbackward: () => this.skip(-SKIP_SECONDS),
    })) {
      navigator.mediaSession?.setActionHandler(action, handler);
    }
  }

  get song() {
    return this.queue[this.place];
  }

  get isPlaying() {
    return Boolean(this.song) && !audio.paused && !audio.error;
  }

  play(songs, place) {
    if (`${songs.map(({ id }) => id)}` !== `${this.queue.map(({ id }) => id)}`) this.#replace(songs);
    this.#isWanted = true;
    this.#load(place);
  }

  add(song) {
    if (this.queue.length >= MAX_QUEUED) return;
    this.queue.push(song);
    this.#isEdited = true;
    if (this.queue.length === 1) this.#load(0);
    else this.#changed();
  }

  remove(place) {
    this.queue.splice(place, 1);
    this.#isEdited = true;
    if (place === this.place) {
      this.#isWanted &&= place < this.queue.length;
      this.#load(Math.max(0, Math.min(place, this.queue.length - 1)));
    } else {
      this.place -= place < this.place;
      this.#changed();
    }
  }

  clear() {
    this.#replace([]);
    this.#isWanted = false;
    this.#load(0);
  }

  undo() {
    if (!this.earlier.length) return;
    this.#restore(this.earlier.pop());
    this.refresh(true).catch(() => {}); // The next poll tells of it.
  }

  // Asks the library about every queued song, or only about those whose files had gone.
  async refresh(isAll) {
    const asked = this.queue.filter(({ trouble }) => isAll || trouble === GONE);
    const found = await lookUp(asked.map(({ id }) => id));
    const fresh = new Map(asked.map((old, k) => {
      const { has_file, ...song } = found[k] ?? old;
      return [old, { ...song, trouble: !found[k] ? REMOVED : has_file ? undefined : GONE }];
    }));
    const before = JSON.stringify(this.queue);
    this.queue = this.queue.map((song) => fresh.get(song) ?? song);
    if (JSON.stringify(this.queue) === before) return;
    this.#showSong();
    this.#changed();
  }

  start() {
    if (audio.error) this.play(this.queue, this.place);
    else if (this.song) this.#want(true);
  }

  toggle() {
    if (this.isPlaying) this.#want(false);
    else this.start();
  }

  next() {
    if (this.place + 1 < this.queue.length) this.#load(this.place + 1);
  }

  previous() {
    if (audio.currentTime > RESTART_SECONDS || this.place === 0) audio.currentTime = 0;
    else this.#load(this.place - 1);
  }

  skip(seconds) {
    audio.currentTime += seconds;
  }

  // For when the server is back.
  resume() {
    if (this.#lostAt !== null) this.#load(this.place, this.#lostAt);
  }

  get #state() {
    return { queue: this.queue, place: this.place, seconds: audio.currentTime, isEdited: this.#isEdited };
  }

  #restore({ queue, place, seconds, isEdited }) {
    [this.queue, this.#isEdited] = [queue, isEdited];
    this.#load(place, seconds);
  }

  // A queue that was built by hand is remembered however many songs are clicked after it.
  #replace(songs) {
    if (this.queue.length) this.earlier = [...this.earlier.filter(({ isEdited }) => isEdited), this.#state].slice(-MAX_UNDONE);
    [this.queue, this.#isEdited] = [[...songs], false];
  }

  #load(place, seconds = 0, isConverted = false) {
    [this.place, this.#isConverted, this.#lostAt] = [place, isConverted, null];
    this.#showSong();
    if (this.song) {
      audio.src = `api/songs/${this.song.id}/${isConverted ? "flac" : "playable"}`;
      audio.currentTime = seconds;
      this.#showTime();
    }
    this.#want(this.#isWanted && Boolean(this.song));
    this.#changed();
  }

  #showSong() {
    const { song } = this;
    document.querySelector("footer").hidden = !song;
    if (!song) return;
    const title = titlesOf(this.queue)[this.place];
    $("playing-title").textContent = title;
    $("playing-artist").textContent = song.trouble ?? song.artist;
    showCover($("playing").querySelector(".cover"), song, true);
    if (navigator.mediaSession) {
      const artwork = [{ src: `api/songs/${song.id}/cover` }];
      navigator.mediaSession.metadata = new MediaMetadata({ ...song, title, artwork });
    }
  }

  #setTrouble(trouble) {
    if (!this.song || this.song.trouble === trouble) return;
    this.queue[this.place] = { ...this.song, trouble };
    this.#showSong();
    this.#changed();
  }

  #want(isWanted) {
    this.#isWanted = isWanted;
    if (isWanted) audio.play().catch(() => {}); // The error event tells of it.
    else audio.pause();
  }

  #goOn() {
    this.#isWanted &&= this.place + 1 < this.queue.length;
    this.next();
  }

  // A format that this browser lacks is converted, and a file that has gone is passed over.
  async #recover() {
    const { src, currentTime } = audio;
    const answers = [fetch(src, { method: "HEAD" }), get("library")];
    const [response] = await Promise.all(answers).catch(() => []);
    if (src !== audio.src || !this.song) return;
    if (!response) {
      this.#lostAt = currentTime;
    } else if (response.ok && !this.#isConverted) {
      this.#load(this.place, currentTime, true);
    } else {
      if (this.song.trouble !== REMOVED) this.#setTrouble(response.status === 404 ? GONE : DAMAGED);
      if (this.#isWanted) this.#goOn();
    }
    this.#changed();
  }

  #showTime() {
    const duration = Number.isFinite(audio.duration) ? audio.duration : (this.song?.seconds ?? 0);
    Object.assign($("seek"), { max: duration, value: audio.currentTime });
    $("seek").ariaValueText = $("elapsed").textContent = clock(audio.currentTime);
    $("duration").textContent = clock(Math.round(duration));
  }

  #changed() {
    document.body.classList.toggle("is-playing", this.isPlaying);
    $("toggle").ariaLabel = this.isPlaying ? "Pause" : "Play";
    $("next").ariaDisabled = this.place + 1 >= this.queue.length;
    this.dispatchEvent(new Event("change"));
  }
})();

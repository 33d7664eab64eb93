// The queue and the player, with the system's media keys.

import { clock, showCover } from "./list.js";

const RESTART_SECONDS = 3; // Later in a song than this, Previous goes to its start.
const MAX_QUEUED = 1000;
export const SKIP_SECONDS = 10;

const $ = (id) => document.getElementById(id);
const audio = $("player");

// It says "change" whenever the queue, the place in it or the playing has changed.
export const player = new (class extends EventTarget {
  queue = [];
  place = 0;
  #isWanted = false; // Whether the listener wants sound, even while none can be had.
  #isConverted = false;
  #lostAt = null; // The second at which the server went away.

  constructor() {
    super();
    const kept = JSON.parse(sessionStorage.getItem("queue"));
    if (kept?.queue.length) {
      this.queue = kept.queue;
      this.#load(kept.place, kept.seconds);
    }
    addEventListener("pagehide", () => {
      sessionStorage.setItem("queue", JSON.stringify({ queue: this.queue, place: this.place, seconds: audio.currentTime }));
    });
    audio.onplay = audio.onpause = () => this.#changed();
    audio.ontimeupdate = audio.ondurationchange = () => this.#showTime();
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
    this.queue = [...songs];
    this.#isWanted = true;
    this.#load(place);
  }

  add(song) {
    if (this.queue.length >= MAX_QUEUED) return;
    this.queue.push(song);
    if (this.queue.length === 1) this.#load(0);
    else this.#changed();
  }

  remove(place) {
    this.queue.splice(place, 1);
    if (place === this.place) {
      this.#isWanted &&= place < this.queue.length;
      this.#load(Math.max(0, Math.min(place, this.queue.length - 1)));
    } else {
      this.place -= place < this.place;
      this.#changed();
    }
  }

  clear() {
    this.queue = [];
    this.#isWanted = false;
    this.#load(0);
  }

  toggle() {
    if (audio.error) this.play(this.queue, this.place);
    else if (this.song) this.#want(audio.paused);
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

  #load(place, seconds = 0, isConverted = false) {
    [this.place, this.#isConverted, this.#lostAt] = [place, isConverted, null];
    const { song } = this;
    document.querySelector("footer").hidden = !song;
    if (song) {
      $("playing-title").textContent = song.title;
      $("playing-artist").textContent = song.artist;
      showCover($("playing").querySelector(".cover"), song, true);
      if (navigator.mediaSession) {
        const artwork = [{ src: `api/songs/${song.id}/cover` }];
        navigator.mediaSession.metadata = new MediaMetadata({ ...song, artwork });
      }
      audio.src = `api/songs/${song.id}/${isConverted ? "flac" : "audio"}`;
      audio.currentTime = seconds;
      this.#showTime();
    }
    this.#want(this.#isWanted);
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
    const response = await fetch(src, { method: "HEAD" }).catch(() => null);
    if (src !== audio.src || !this.song) return;
    if (!response) {
      this.#lostAt = currentTime;
    } else if (response.ok && !this.#isConverted) {
      this.#load(this.place, currentTime, true);
    } else {
      this.queue[this.place] = { ...this.song, isLost: true };
      $("playing-artist").textContent = "Its file has gone, or is damaged.";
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

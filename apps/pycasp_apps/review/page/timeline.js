// The waveform, with a lane for each speaker below it. Only the turns in view are drawn.

import { byId, clamp, clock, colour, element } from "./common.js";
import { MIN_SECONDS } from "./edits.js";
import WaveSurfer from "./wavesurfer.js";

const FIRST_VIEW_SECONDS = 120;
const MAX_PIXELS_PER_SECOND = 400;
const MAX_WIDTH = 8e6; // Browsers cannot lay out much more.
const TICK_SECONDS = [0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600];
const DRAG_PIXELS = 4;

export class Timeline {
  /** `on` has `seek(seconds)`, `choose(turn, seconds)` and `resize(turn, {start} or {end})`. */
  constructor(audio, peaks, seconds, on) {
    Object.assign(this, { audio, seconds, on, turns: [], speakers: [], chosen: null });
    this.lanes = byId("lanes");
    const firstView = Math.min(FIRST_VIEW_SECONDS, this.width / 10);
    this.wanted = this.width / firstView;
    this.wave = WaveSurfer.create({
      container: byId("waveform"),
      peaks: [Float32Array.from(peaks, (peak) => peak / 255)],
      duration: seconds,
      minPxPerSec: this.wanted,
      height: 72,
      waveColor: "#8b909a",
      progressColor: "#8b909a",
      cursorWidth: 0,
      autoScroll: false,
      hideScrollbar: true,
      interact: false,
    });
    for (const event of ["scroll", "redrawcomplete"]) this.wave.on(event, () => this.draw());
    byId("timeline").addEventListener("pointerdown", (event) => this.press(event));
    addEventListener("pointerup", () => this.gesture?.abort()); // For a press that ends elsewhere.
    byId("timeline").addEventListener("wheel", (event) => this.wheel(event), { passive: false });
  }

  get width() { return byId("timeline").clientWidth; }
  get scale() { return this.wave.getWrapper().scrollWidth / this.seconds; }
  get left() { return this.wave.getScroll(); }

  timeAt(event) {
    const x = event.clientX - byId("timeline").getBoundingClientRect().left;
    return clamp((this.left + x) / this.scale, 0, this.seconds);
  }

  show(turns, speakers, chosen) {
    if (turns !== this.turns) this.gesture?.abort(); // The turn that it holds may be gone.
    Object.assign(this, { turns, speakers, chosen });
    this.draw();
  }

  /** Scroll, if this moment is out of view. */
  reveal(seconds) {
    const x = seconds * this.scale - this.left;
    if (x < 0 || x > this.width - 20) this.wave.setScroll(seconds * this.scale - this.width / 8);
    this.placePlayhead();
  }

  zoom(factor, anchor = this.audio.currentTime) {
    const x = clamp(anchor * this.scale - this.left, 0, this.width);
    const kept = (this.left + x) / this.scale;
    const most = Math.min(MAX_PIXELS_PER_SECOND, MAX_WIDTH / this.seconds);
    this.wave.zoom(clamp(this.scale * factor, this.width / this.seconds, most));
    this.wave.setScroll(kept * this.scale - x);
    this.draw();
  }

  draw() {
    const { scale, left, width } = this;
    const lanes = new Map();
    this.speakers.forEach((name, number) => {
      const lane = element("div", "", { className: "lane" });
      lane.style.setProperty("--colour", colour(number));
      lane.append(element("span", name));
      lanes.set(name, lane);
    });
    for (const turn of this.turns) {
      const { start, end } = turn === this.held ? { ...turn, ...this.dragged } : turn;
      const [from, to] = [Math.max(start * scale - left, -50), Math.min(end * scale - left, width + 50)];
      if (to < 0 || from > width) continue;
      const bar = element("div", "", { className: turn === this.chosen ? "turn chosen" : "turn", turn });
      Object.assign(bar.style, { left: `${from}px`, width: `${to - from}px` });
      for (const edge of turn === this.chosen ? ["start", "end"] : []) {
        bar.appendChild(element("div", "", { className: "handle" })).dataset.edge = edge;
      }
      lanes.get(turn.speaker).append(bar);
    }
    this.lanes.replaceChildren(...lanes.values());

    const step = TICK_SECONDS.find((seconds) => seconds * scale >= 80) ?? 86400;
    const ticks = [];
    for (let n = Math.floor(left / scale / step); n * step * scale < left + width; n++) {
      ticks.push(element("span", clock(n * step, step < 1 ? 1 : 0)));
      ticks.at(-1).style.left = `${n * step * scale - left}px`;
    }
    byId("ruler").replaceChildren(...ticks);
    this.placePlayhead();
  }

  placePlayhead() {
    byId("playhead").style.left = `${this.audio.currentTime * this.scale - this.left}px`;
  }

  /** A drag moves the edge that it began on, or else scrolls. A click chooses a turn or a moment. */
  press(down) {
    if (down.button) return;
    const surface = byId("timeline");
    // Leaving a box takes in what was typed there, which replaces turns. So look only after that.
    surface.focus({ preventScroll: true });
    const target = down.target.isConnected ? down.target : document.elementFromPoint(down.clientX, down.clientY);
    const { edge } = target.dataset;
    const { turn } = target.closest(".turn") ?? {};
    const [left, pressed] = [this.left, this.timeAt(down)];
    const ending = new AbortController();
    const listen = (type, handler) => surface.addEventListener(type, handler, { signal: ending.signal });
    let hasMoved = false;
    this.gesture?.abort();
    Object.assign(this, { gesture: ending, held: edge && turn });
    ending.signal.onabort = () => (this.dragged = this.held = this.gesture = null);

    listen("pointermove", (event) => {
      if (!event.buttons) return ending.abort();
      if (!(hasMoved ||= Math.abs(event.clientX - down.clientX) > DRAG_PIXELS)) return;
      surface.setPointerCapture(down.pointerId);
      if (!edge) return this.wave.setScroll(left + down.clientX - event.clientX);
      const range = edge === "start" ? [0, turn.end - MIN_SECONDS] : [turn.start + MIN_SECONDS, this.seconds];
      this.dragged = { [edge]: clamp(turn[edge] + this.timeAt(event) - pressed, ...range) };
      this.draw();
    });
    for (const type of ["pointerup", "pointercancel"]) {
      listen(type, () => {
        const { dragged } = this;
        ending.abort();
        if (type === "pointercancel") this.draw();
        else if (dragged) this.on.resize(turn, dragged);
        else if (!hasMoved && turn && !edge) this.on.choose(turn, pressed);
        else if (!hasMoved) this.on.seek(pressed);
      });
    }
  }

  wheel(event) {
    if (event.ctrlKey) this.zoom(2 ** (-clamp(event.deltaY, -50, 50) / 100), this.timeAt(event));
    else if (event.deltaX) this.wave.setScroll(this.left + event.deltaX);
    else return;
    event.preventDefault();
  }
}

// The transcript. The server gives its words to the speakers, just as `pycasp convert` will.

import { byId, clock, colour, element, report, request } from "./common.js";
import { rows } from "./edits.js";

const DEBOUNCE_MS = 150; // A run of edits costs one request.

export class Transcript {
  constructor(onSeek) {
    Object.assign(this, { box: byId("transcript"), spans: [], current: null });
    byId("words").hidden = false;
    this.box.addEventListener("click", ({ target }) => target.phrase && onSeek(target.phrase));
  }

  update({ key, turns, speakers }) {
    clearTimeout(this.timer);
    const timer = setTimeout(async () => {
      try {
        const phrases = await request("POST", "transcript", { key, turns: rows(turns) });
        report("transcript");
        if (this.timer === timer) this.draw(phrases, speakers);
      } catch (error) {
        report("transcript", error);
      }
    }, DEBOUNCE_MS);
    this.timer = timer;
  }

  draw(phrases, speakers) {
    const paragraphs = document.createDocumentFragment();
    let [previous, words] = [];
    this.spans = phrases.map(([start, end, text, speaker]) => {
      if (speaker !== previous) {
        const paragraph = paragraphs.appendChild(element("p"));
        paragraph.style.setProperty("--colour", colour(speakers.indexOf(speaker)));
        words = element("div", "", { dir: "auto" });
        paragraph.append(element("b", speaker ?? ""), element("time", clock(start)), words);
        previous = speaker;
      }
      const span = element("span", text, { phrase: { start, end, speaker } });
      words.append(span, " ");
      return span;
    });
    this.box.replaceChildren(paragraphs);
  }

  follow(seconds) {
    const span = this.spans.findLast(({ phrase }) => phrase.start <= seconds + 0.05) ?? null;
    if (span === this.current) return;
    this.current?.classList.remove("now");
    if (!(this.current = span)) return;
    span.classList.add("now");
    const top = span.offsetTop - this.box.scrollTop;
    if (top < 0 || top > this.box.clientHeight - 50) this.box.scrollTop = span.offsetTop - 50;
  }
}

// The page: what each button and key does, and how the state is shown.

import { byId, clamp, clock, colour, element, field, menuButton, parseClock, report, request, shared } from "./common.js";
import { Edits, keyOf, MIN_SECONDS, rows } from "./edits.js";
import { Timeline } from "./timeline.js";
import { Transcript } from "./transcript.js";

const SAMPLE_SECONDS = 6;
const NEW_TURN_SECONDS = 2;
const SPEEDS = [0.5, 0.75, 1, 1.25, 1.5, 2];
const DOUBTFUL = 0.7; // A turn's confidence.
const LEAD_SECONDS = 1; // What is played before and after a word that is looked for.
const TURN_FORMATS = { rttm: "RTTM", csv: "CSV", json: "JSON", eaf: "ELAN", textgrid: "Praat TextGrid" };
const FORMATS = { docx: "Word", txt: "Text", srt: "SRT subtitles", vtt: "VTT subtitles", ...TURN_FORMATS };
const SLACK_SECONDS = 0.001; // Times are rounded to this, and the playhead is not.

const loading = [request("GET", "turns"), request("GET", "peaks", undefined, "arrayBuffer"), request("GET", "words")];
const [file, peaks, words] = await Promise.all(loading).catch((error) => {
  report("file", error);
  throw error;
});
const audio = document.body.appendChild(new Audio("api/sound"));
const edits = new Edits(file, edited);
const timeline = new Timeline(audio, new Uint8Array(peaks), file.seconds, { seek, choose, resize });
const transcript = file.hasTranscript ? new Transcript(words, edits, { onPlay: playPhrase, onLeave: leave }) : null;
const samplesPlayed = new Map();
let chosen = null; // Always one of `edits.turns`, or none.
let stopAt = Infinity;
let offers = {}; // For a linked label, the name that the person has in another recording.
let hit = null; // The match that was found last.
let doubt = -1; // When the last doubt that was played begins.
let saving = Promise.resolve();

// Playing

function movePlayhead(seconds) {
  transcript?.pin(null);
  stopAt = Infinity;
  audio.currentTime = clamp(seconds, 0, file.seconds);
  timeline.reveal(audio.currentTime);
  showTime();
}

function seek(seconds) {
  movePlayhead(seconds);
  chooseAtPlayhead();
}

/** Choose the last turn to begin under the playhead, unless one there is already chosen. */
function chooseAtPlayhead() {
  const now = audio.currentTime + SLACK_SECONDS;
  const isUnder = (turn) => turn.start <= now && now < turn.end;
  const turn = chosen && isUnder(chosen) ? chosen : (edits.turns.findLast(isUnder) ?? null);
  if (turn === chosen) return;
  chosen = turn;
  showTurn();
}

function play(end = Infinity) {
  if (audio.error) {
    const now = audio.currentTime;
    audio.load();
    audio.currentTime = now;
  }
  stopAt = end;
  if (end === Infinity) transcript?.pin(null);
  audio.play().catch(() => {}); // It fails if a pause follows at once. Other faults fire an error event.
}

function playTurn(turn, seconds = Infinity) {
  choose(turn);
  play(Math.min(turn.end, turn.start + seconds));
}

/** A transcript's times are rough, so its word may begin in the turn before. */
function playPhrase(phrase) {
  const near = edits.turns.filter((turn) => shared(turn, phrase) > 0);
  const turn = near.sort((a, b) => shared(b, phrase) - shared(a, phrase)).find((t) => t.speaker === phrase.speaker);
  if (turn) choose(turn, Math.max(turn.start, phrase.start));
  else seek(phrase.start);
  play();
}

/** Play some words with a little on each side, and keep the first marked for correcting. */
function playAround(first, last = first) {
  seek(first.start);
  movePlayhead(first.start - LEAD_SECONDS);
  play(last.end + LEAD_SECONDS);
  transcript.pin(first);
}

function setSpeed(speed) {
  if (speed) byId("speed").textContent = `${(audio.defaultPlaybackRate = audio.playbackRate = speed)}×`;
}

/** The next word that Whisper was unsure of, or turn that diarization was, unless it is corrected. */
function nextDoubt() {
  const isUnchanged = ([start, end]) => (turn) => Math.abs(turn.start - start) + Math.abs(turn.end - end) < 0.01;
  const turns = file.confidences.filter(([, , confidence]) => confidence < DOUBTFUL).map((each) => edits.turns.find(isUnchanged(each)));
  const doubts = [...turns.filter(Boolean), ...(transcript?.inTime.filter((word) => transcript.isDoubtful(word)) ?? [])];
  const isNear = Math.abs(audio.currentTime - doubt) < SAMPLE_SECONDS + LEAD_SECONDS;
  const next = doubts.sort((a, b) => a.start - b.start).find(({ start }) => start > (isNear ? doubt : audio.currentTime));
  if (!next) return say(doubts.length ? "There are no more doubts after this." : "Nothing is marked as doubtful.");
  doubt = next.start;
  if (next.id) playAround(next);
  else playTurn(next, SAMPLE_SECONDS);
  say(next.id ? "This word is doubtful. Press E to correct it." : "The speaker of this turn is doubtful.");
}

/** Play another of the speaker's turns each time, first the longest with nobody else talking. */
function playSample(name) {
  const others = edits.turns.filter((turn) => turn.speaker !== name);
  const worth = (turn) => others.reduce((sum, other) => sum - 3 * Math.max(shared(turn, other), 0), turn.end - turn.start);
  const own = edits.turns.filter((turn) => turn.speaker === name).map((turn) => [worth(turn), turn]);
  const count = samplesPlayed.get(name) ?? 0;
  const [, turn] = own.sort((a, b) => b[0] - a[0])[count % own.length];
  samplesPlayed.set(name, count + 1);
  playTurn(turn, SAMPLE_SECONDS);
}

function followPlayback() {
  if (audio.currentTime >= stopAt) {
    audio.pause();
    stopAt = Infinity;
  }
  // A turn stays chosen while it is played by itself, and while it is being edited.
  const isHeld = stopAt < Infinity || timeline.held || byId("menu").open || document.activeElement.matches("#turn input");
  if (!audio.paused && !isHeld) chooseAtPlayhead();
  if (!audio.paused && !timeline.held) timeline.reveal(audio.currentTime);
  showTime();
}

// Editing

function choose(turn, seconds = turn?.start) {
  chosen = turn ?? null;
  if (turn) movePlayhead(seconds);
  showTurn();
}

function step(direction) {
  const now = audio.currentTime;
  const next = edits.turns.findIndex((turn) => turn.start >= now - SLACK_SECONDS);
  const later = next < 0 ? edits.turns.length : next;
  const index = chosen ? edits.turns.indexOf(chosen) + direction : later - (direction < 0);
  if (edits.turns[index]) choose(edits.turns[index]);
}

function change(turn, ...parts) {
  if (!turn) return say("Choose a turn first.");
  chosen = edits.replace([turn], parts.map((part) => ({ ...turn, ...part }))) ?? null;
  showTurn();
}

function resize(turn, edge) {
  if (!turn) return change(turn);
  const { start, end } = { ...turn, ...edge };
  const last = Math.max(file.seconds + SLACK_SECONDS, turn.end);
  if (start >= 0 && start + MIN_SECONDS / 2 < end && end <= last) return change(turn, edge);
  showTurn();
  say("A turn must end after it starts, and lie within the recording.");
}

/** Between turns, this starts the next one earlier, or ends the last one later. */
function resizeToPlayhead(edge) {
  const now = audio.currentTime;
  const next = () => edits.turns.find((turn) => turn.start >= now);
  const last = () => edits.turns.filter((turn) => turn.start < now).sort((a, b) => a.end - b.end).at(-1);
  resize(chosen ?? (edge === "start" ? next() : last()), { [edge]: now });
}

function reassign(speaker) {
  if (speaker !== undefined && speaker !== chosen?.speaker) change(chosen, { speaker });
}

/** The second part is chosen, since that is usually the one that belongs to someone else. */
function split() {
  const now = audio.currentTime;
  if (chosen && chosen.start + MIN_SECONDS <= now && now <= chosen.end - MIN_SECONDS) change(chosen, { start: now }, { end: now });
  else say("Put the playhead inside the chosen turn to split it there.");
}

function add() {
  const start = Math.max(Math.min(audio.currentTime, file.seconds - NEW_TURN_SECONDS / 4), 0);
  const end = Math.min(start + NEW_TURN_SECONDS, file.seconds);
  const isFree = (name) => !edits.turns.some((t) => t.speaker === name && t.start < end && start < t.end);
  const speaker = [chosen?.speaker, ...edits.speakers].find((name) => name && isFree(name));
  choose(edits.replace([], [{ start, end, speaker: speaker ?? edits.newSpeaker() }]));
}

function rename(old, typed) {
  const cleaned = typed.replace(/[\p{Cc}\p{Cs}\s\ufffe\uffff]+/gu, " ").trim().normalize();
  // Names that look the same are one speaker when a file is read.
  const taken = edits.speakers.find((name) => name !== old && name.normalize("NFKC") === cleaned.normalize("NFKC"));
  const [name, before, { activeElement }] = [taken ?? cleaned, chosen, document];
  if (!name || name === old || !edits.speakers.includes(old)) return;
  if (taken && rowOf(old).contains(activeElement)) rowOf(taken).querySelector(`.${activeElement.className}`).focus();
  edits.rename(old, name);
  if (before && !chosen) {
    const holds = (turn) => turn.speaker === name && turn.start <= before.start && before.end <= turn.end;
    chosen = edits.turns.find((turn) => keyOf(turn) === keyOf({ ...before, speaker: name })) ?? edits.turns.find(holds) ?? null;
  }
  showTurn();
  if (taken) say(`Merged ${old} into ${name}. Not saved yet.`);
}

/** Go to the next match after the last one, or else after the playhead. */
function find(direction = 1) {
  const matches = transcript.matches(byId("find").value);
  const from = hit?.words[0].index ?? (transcript.current?.index ?? 0) - direction / 2;
  const isBeyond = ({ words }) => direction * (words[0].index - from) > 0;
  hit = (direction > 0 ? (matches.find(isBeyond) ?? matches[0]) : (matches.findLast(isBeyond) ?? matches.at(-1))) ?? null;
  byId("found").value = hit ? `${matches.indexOf(hit) + 1} of ${matches.length}` : "None";
  if (hit) playAround(hit.words[0], hit.words.at(-1));
}

function replace(areAll) {
  const matches = transcript.matches(byId("find").value).filter(({ words }) => areAll || words[0] === hit?.words[0]);
  transcript.replace(matches, byId("replacement").value.trim());
  if (!areAll) return find();
  byId("found").value = `${matches.length} replaced`;
}

function leave() {
  byId("timeline").focus({ preventScroll: true });
}

function takeTyping() {
  document.activeElement.takeTyping?.();
}

function restored(turns) {
  if (turns.length && turns.length <= 2) choose(turns[0]);
  else chooseAtPlayhead();
}

function edited() {
  if (!edits.turns.includes(chosen)) chosen = null;
  edits.store();
  showAll();
}

function followOtherTabs() {
  const { version } = edits;
  if (!edits.follow()) return;
  if (edits.version !== version) report("file");
  byId("menu").close();
  chosen = (chosen && edits.turns.find((turn) => keyOf(turn) === keyOf(chosen))) ?? null;
  if (!chosen) chooseAtPlayhead();
  showAll();
}

// Saving

/** Saves run one at a time, since each needs the version that the last one made. */
function save() {
  takeTyping();
  saving = saving.then(async () => {
    const { key, version, written, turns, words } = edits;
    if (!edits.isUnsaved) return showAll();
    const answer = await request("PUT", "turns", { key, version, written, turns: rows(turns), words });
    followOtherTabs();
    edits.markSaved(answer, turns);
    if (!answer.wordsError) edits.savedWords = words;
    report("file", answer.wordsError && { message: answer.wordsError });
    edited();
    const names = [file.file, answer.wordsFile].filter(Boolean).join(" and ");
    const backup = answer.backup ? ` The earlier version is ${answer.backup}.` : "";
    if (!edits.isUnsaved && edits.file === file.file) say(`Saved in ${names}.${backup}`);
  }).catch(complain);
}

async function saveCopy() {
  const answer = await request("POST", "copy", { key: edits.key, turns: rows(edits.turns) });
  say(`Your edits are in ${answer.file}.`);
}

async function download(format) {
  const { key, turns, words } = edits;
  const content = await request("POST", "export", { key, turns: rows(turns), words, format }, "blob");
  const name = `${file.recording.replace(/\.[^.]*$/, "")}.${format === "textgrid" ? "TextGrid" : format}`;
  const link = element("a", "", { href: URL.createObjectURL(content), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

async function loadOffers() {
  offers = await request("GET", "offers").catch(() => ({}));
  showSpeakers();
}

async function takeTheirs() {
  const theirs = await request("GET", "turns");
  if (theirs.key !== edits.key) return location.reload();
  report("file");
  edits.adopt(theirs);
  say(`Loaded ${file.file}. Undo brings your edits back.`);
}

// Showing

function say(text) {
  byId("status").textContent = text;
}

function complain(error) {
  report("file", error);
}

function showAll() {
  const { isUnsaved } = edits;
  document.title = `${isUnsaved ? "• " : ""}${file.recording} - PyCASP review`;
  say(isUnsaved ? "Not saved yet." : `Saved in ${edits.file}.`);
  const beside = `${file.file} cannot hold these edits and all that it has, so it is left as it is. Your turns are saved beside it, in ${edits.file}.`;
  report("beside", edits.file !== file.file && { message: beside });
  report("draft", isUnsaved && !edits.isStored && { message: "This browser cannot keep your edits. Save before you leave the page." });
  byId("undo").disabled = !edits.done.length;
  byId("redo").disabled = !edits.undone.length;
  showSpeakers();
  showTurn();
  transcript?.update();
}

function showTime() {
  byId("time").value = clock(audio.currentTime, 1);
  byId("position").value = audio.currentTime;
  byId("play").textContent = audio.paused ? "Play" : "Pause";
  timeline.placePlayhead();
  transcript?.follow(audio.currentTime);
}

function showTurn() {
  byId("speaker").textContent = chosen?.speaker ?? "";
  for (const edge of ["start", "end"]) byId(edge).show(chosen ? clock(chosen[edge], 3).replace(/0{1,2}$/, "") : "");
  byId("which").value = `${chosen ? edits.turns.indexOf(chosen) + 1 : "–"} of ${edits.turns.length}`;
  byId("turn").disabled = !chosen;
  timeline.show(edits.turns, edits.speakers, chosen);
  // A button that is disabled while it has the focus would swallow the keys.
  if (document.activeElement.matches("button:disabled")) byId("timeline").focus({ preventScroll: true });
}

function rowOf(name) {
  return [...byId("speakers").children].find((row) => row.speaker === name);
}

/** A speaker keeps their row, even when renamed, so that the focus stays where it is. */
function showSpeakers() {
  const list = byId("speakers");
  const spare = [...list.children].filter((row) => !edits.speakers.includes(row.speaker));
  const wanted = edits.speakers.map((name) => rowOf(name) ?? spare.shift() ?? newRow());
  for (const row of spare) row.remove();
  edits.speakers.forEach((name, number) => {
    const row = Object.assign(wanted[number], { speaker: name });
    if (list.children[number] !== row) list.insertBefore(row, list.children[number] ?? null);
    const [sample, input, talk, merge, offer] = row.children;
    const seconds = edits.turns.reduce((sum, t) => sum + (t.speaker === name) * (t.end - t.start), 0);
    row.style.setProperty("--colour", colour(number));
    const playLabel = `Play a sample of ${name}`;
    // A button whose text is replaced while it is pressed may lose its click.
    if (sample.number !== number) Object.assign(sample, { number, textContent: `▶\ufe0e ${number + 1}` });
    Object.assign(sample, { title: playLabel, ariaLabel: playLabel });
    Object.assign(input, { ariaLabel: `Name of speaker ${number + 1}` }).show(name);
    Object.assign(merge, { ariaLabel: `Merge ${name} into`, disabled: edits.speakers.length < 2 });
    talk.textContent = clock(seconds);
    offer.hidden = !Object.hasOwn(offers, name);
    if (!offer.hidden) offer.textContent = `Use ${offers[name]}, as in another recording`;
  });
}

function newRow() {
  const row = byId("speaker-row").content.firstElementChild.cloneNode(true);
  const [sample, input, , merge, offer] = row.children;
  offer.onclick = () => (rename(row.speaker, offers[row.speaker]), leave());
  sample.onclick = ({ detail: isByPointer }) => {
    playSample(row.speaker);
    if (isByPointer) byId("timeline").focus({ preventScroll: true }); // R and the digits work there.
  };
  input.onfocus = () => input.select();
  field(input, (typed) => rename(row.speaker, typed));
  menuButton(merge, () => {
    const others = edits.speakers.filter((other) => other !== row.speaker);
    return others.map((other) => [`into ${other}`, () => rename(row.speaker, other)]);
  });
  return row;
}

// Buttons and keys

const actions = {
  "play": () => (audio.paused ? play() : audio.pause()),
  "play-turn": () => chosen && playTurn(chosen),
  "previous": () => step(-1),
  "next": () => step(1),
  "zoom-in": () => timeline.zoom(2),
  "zoom-out": () => timeline.zoom(0.5),
  "delete": () => change(chosen),
  "undo": () => restored(edits.undo()),
  "redo": () => restored(edits.redo()),
  "doubt": nextDoubt,
  "replace": () => replace(false),
  "replace-all": () => replace(true),
  "save-copy": () => saveCopy().catch(complain),
  "take-theirs": () => takeTheirs().catch(complain),
  split,
  add,
  save,
};
const keys = {
  " ": actions.play,
  "enter": actions["play-turn"],
  "arrowup": actions.previous,
  "arrowdown": actions.next,
  "arrowleft": (event) => seek(audio.currentTime - (event.shiftKey ? 0.1 : 1)),
  "arrowright": (event) => seek(audio.currentTime + (event.shiftKey ? 0.1 : 1)),
  "[": () => resizeToPlayhead("start"),
  "]": () => resizeToPlayhead("end"),
  "+": actions["zoom-in"],
  "=": actions["zoom-in"],
  "-": actions["zoom-out"],
  "delete": actions.delete,
  "backspace": actions.delete,
  "<": () => setSpeed(SPEEDS[SPEEDS.indexOf(audio.playbackRate) - 1]),
  ">": () => setSpeed(SPEEDS[SPEEDS.indexOf(audio.playbackRate) + 1]),
  "d": nextDoubt,
  "e": () => transcript?.edit(),
  "f": () => transcript && (byId("find").focus(), byId("find").select()),
  "s": split,
  "a": add,
  "n": () => reassign(edits.newSpeaker()),
  "r": () => (chosen ? rowOf(chosen.speaker).querySelector(".name").focus() : say("Choose a turn first.")),
  "z": (event) => (event.shiftKey ? actions.redo() : actions.undo()),
};
for (let n = 1; n <= 9; n++) keys[n] = () => reassign(edits.speakers[n - 1]);

function actionFor(event) {
  const { target } = event;
  const key = event.key.toLowerCase();
  const isCommand = (event.ctrlKey && !event.altKey) || event.metaKey; // AltGr is both, and types [.
  if (isCommand && key === "s") return save;
  if (event.defaultPrevented || byId("menu").open || event.isComposing) return null;
  if (isCommand && key === "enter") return actions.play;
  if (target.matches("#find, #replacement")) {
    const enter = () => (target.id === "find" ? find(event.shiftKey ? -1 : 1) : replace(false));
    return { enter, escape: leave }[key];
  }
  if (target.takeTyping) {
    const next = key === "tab" && !event.shiftKey && target.matches(".name") && target.parentNode.nextElementSibling;
    if (key === "tab") takeTyping(); // It may remove the row that Tab would move along.
    if (next?.isConnected) return () => next.querySelector(".name").focus();
    if (key === "escape") return () => ((target.value = target.shown), leave());
    return key === "enter" && leave;
  }
  if (isCommand) return { z: keys.z, y: actions.redo }[key];
  // A name that is typed one Tab too early or too late must not edit the turns.
  if (target.closest("#speakers, [role=search]")) return null;
  const isItsOwn = target.matches("button, summary") ? [" ", "enter"].includes(key) : target.id === "transcript" && key.startsWith("arrow");
  return !isItsOwn && !(event.altKey && key.startsWith("arrow")) && keys[key];
}

document.addEventListener("keydown", (event) => {
  const action = actionFor(event);
  if (!action) return;
  event.preventDefault();
  action(event);
});
for (const [id, action] of Object.entries(actions)) byId(id).addEventListener("click", action);
for (const edge of ["start", "end"]) {
  field(byId(edge), (typed) => resize(chosen, { [edge]: parseClock(typed) }));
}
menuButton(byId("speaker"), () => [
  ...edits.speakers.map((name) => [name, () => reassign(name), name === chosen.speaker]),
  ["New speaker", keys.n],
]);
menuButton(byId("speed"), () => SPEEDS.map((speed) => [`${speed}×`, () => setSpeed(speed), speed === audio.playbackRate]));
menuButton(byId("export"), () => {
  const formats = Object.entries(transcript ? FORMATS : TURN_FORMATS);
  return formats.map(([format, name]) => [name, () => download(format).catch(complain)]);
});
byId("find").addEventListener("input", () => {
  hit = null;
  byId("found").value = "";
});
addEventListener("focus", loadOffers);
byId("position").addEventListener("input", ({ target }) => seek(target.valueAsNumber));
for (const type of ["timeupdate", "pause"]) audio.addEventListener(type, followPlayback);
audio.addEventListener("play", function everyFrame() {
  followPlayback();
  if (!audio.paused) requestAnimationFrame(everyFrame);
});
audio.addEventListener("error", () => {
  report("sound", { message: "The sound could not be loaded. Check that pycasp review is running, and press Play." });
  audio.pause();
});
audio.addEventListener("canplay", () => report("sound"));
for (const type of ["storage", "focus", "pageshow"]) addEventListener(type, followOtherTabs);
addEventListener("pagehide", takeTyping);
addEventListener("beforeunload", (event) => {
  takeTyping();
  if (!edits.isStored && edits.isUnsaved) event.preventDefault();
});

byId("recording").textContent = file.recording;
byId("position").max = file.seconds;
showAll();
choose(edits.turns[0]);
leave();
loadOffers();
byId("back").hidden = !file.inFolder;
if (/^#[\d.]+$/.test(location.hash)) { // A hit of the folder's search.
  seek(Number(location.hash.slice(1)));
  play();
}
if (edits.version !== file.version) {
  complain({ message: `${file.file} has been changed by something else.`, isConflict: true });
}

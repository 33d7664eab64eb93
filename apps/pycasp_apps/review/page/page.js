// The page: what each button and key does, and how the state is shown.

import { byId, clamp, clock, colour, element, request } from "./common.js";
import { Edits, MIN_SECONDS, rows } from "./edits.js";
import { Timeline } from "./timeline.js";
import { Transcript } from "./transcript.js";

const SAMPLE_SECONDS = 6;
const NEW_TURN_SECONDS = 2;

const file = await request("GET", "turns").catch((error) => {
  complain(error);
  throw error;
});
const peaks = new Uint8Array(await (await fetch("api/peaks")).arrayBuffer());
const audio = document.body.appendChild(new Audio("api/sound"));
const edits = new Edits(file, edited);
const timeline = new Timeline(audio, peaks, file.seconds, { seek, choose, resize });
const transcript = file.hasTranscript ? new Transcript((start) => play(start)) : null;
const samplesPlayed = new Map();
let chosen = edits.turns[0] ?? null;
let stopAt = Infinity;
let isStored = true;
let saving = Promise.resolve();

// Playing

function seek(seconds) {
  stopAt = Infinity;
  audio.currentTime = clamp(seconds, 0, file.seconds);
  timeline.reveal(audio.currentTime);
  showTime();
}

function play(start, end = Infinity) {
  seek(start);
  stopAt = end;
  audio.play().catch(() => {}); // It is refused only if a pause follows at once.
}

/** Each time another of the speaker's turns, starting with the longest in which nobody else talks. */
function playSample(name) {
  const others = edits.turns.filter((turn) => turn.speaker !== name);
  const shared = (a, b) => Math.max(Math.min(a.end, b.end) - Math.max(a.start, b.start), 0);
  const worth = (turn) => others.reduce((sum, other) => sum - 3 * shared(turn, other), turn.end - turn.start);
  const own = edits.turns.filter((turn) => turn.speaker === name).map((turn) => [worth(turn), turn]);
  const count = samplesPlayed.get(name) ?? 0;
  const [, turn] = own.sort((a, b) => b[0] - a[0])[count % own.length];
  samplesPlayed.set(name, count + 1);
  choose(turn);
  play(turn.start, Math.min(turn.end, turn.start + SAMPLE_SECONDS));
}

function followPlayback() {
  if (audio.currentTime >= stopAt) {
    audio.pause();
    stopAt = Infinity;
  }
  if (!audio.paused) timeline.reveal(audio.currentTime);
  showTime();
}

// Editing

function choose(turn, seconds = turn?.start) {
  chosen = turn ?? null;
  if (turn) seek(seconds);
  showTurn();
}

function step(direction) {
  const now = audio.currentTime;
  const next = edits.turns.findIndex((turn) => turn.start >= now - 0.001);
  const later = next < 0 ? edits.turns.length : next;
  const index = chosen ? edits.turns.indexOf(chosen) + direction : later - (direction < 0);
  if (edits.turns[index]) choose(edits.turns[index]);
}

function change(...parts) {
  if (!chosen) return;
  chosen = edits.replace([chosen], parts.map((part) => ({ ...chosen, ...part }))) ?? null;
  showTurn();
}

function resize(turn, edge) {
  const { start, end } = { ...turn, ...edge };
  if (start >= 0 && start + MIN_SECONDS / 2 < end && end <= Math.max(file.seconds + 0.001, turn.end)) return change(edge);
  showTurn();
  say("A turn must end after it starts, and lie within the recording.");
}

function reassign(speaker) {
  if (speaker !== undefined && speaker !== chosen?.speaker) change({ speaker });
}

/** The second part is chosen, since that is usually the one that belongs to someone else. */
function split() {
  const now = audio.currentTime;
  if (chosen && chosen.start + MIN_SECONDS <= now && now <= chosen.end - MIN_SECONDS) change({ start: now }, { end: now });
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
  const name = typed.replace(/[\p{Cc}\p{Cs}\s]+/gu, " ").trim().normalize();
  if (!name || name === old) return showSpeakers();
  const [before, isMerge] = [chosen, edits.speakers.includes(name)];
  edits.rename(old, name);
  if (before && !chosen) {
    chosen = edits.turns.find((t) => t.speaker === name && t.start <= before.start && before.end <= t.end) ?? null;
  }
  showTurn();
  if (isMerge) say(`Merged ${old} into ${name}. Not saved yet.`);
}

function restored(turns) {
  if (turns.length && turns.length <= 2) choose(turns[0]);
}

function edited() {
  if (!edits.turns.includes(chosen)) chosen = null;
  isStored = edits.store();
  showAll();
}

// Saving

/** One at a time, since each needs the version that the last one made. */
function save() {
  if (document.activeElement.matches("input")) byId("timeline").focus(); // Takes in what is being typed.
  saving = saving.then(async () => {
    const { key, version, turns } = edits;
    if (!edits.isUnsaved) return showAll();
    const answer = await request("PUT", "turns", { key, version, turns: rows(turns) });
    edits.markSaved(answer.version, turns);
    byId("problem").hidden = true;
    edited();
    if (answer.backup) say(`Saved in ${file.file}. The earlier version is ${answer.backup}.`);
  }).catch(complain);
}

async function saveCopy() {
  const answer = await request("POST", "copy", { key: edits.key, turns: rows(edits.turns) });
  say(`Your edits are in ${answer.file}.`);
}

async function takeTheirs() {
  const theirs = await request("GET", "turns");
  if (theirs.key !== edits.key) return location.reload();
  byId("problem").hidden = true;
  edits.adopt(theirs);
  say(`Loaded ${file.file}. Undo brings your edits back.`);
}

// Showing

function say(text) {
  byId("status").textContent = text;
}

function complain({ message, isConflict }) {
  byId("problem-text").textContent = isConflict ? `${message} Your edits are not saved.` : message;
  byId("save-copy").hidden = byId("take-theirs").hidden = !isConflict;
  byId("problem").hidden = false;
}

function showAll() {
  const { isUnsaved } = edits;
  document.title = `${isUnsaved ? "• " : ""}${file.recording} - PyCASP review`;
  say(isUnsaved ? "Not saved yet." : `Saved in ${file.file}.`);
  byId("undo").disabled = !edits.done.length;
  byId("redo").disabled = !edits.undone.length;
  showSpeakers();
  showTurn();
  transcript?.update(edits, complain);
}

function showTime() {
  byId("time").value = clock(audio.currentTime, 1);
  byId("position").value = audio.currentTime;
  byId("play").textContent = audio.paused ? "Play" : "Pause";
  timeline.placePlayhead();
  transcript?.follow(audio.currentTime);
}

function showTurn() {
  const options = edits.speakers.map((name) => new Option(name, name, false, name === chosen?.speaker));
  byId("speaker").replaceChildren(...options, new Option("New speaker", ""));
  for (const edge of ["start", "end"]) byId(edge).value = chosen?.[edge] ?? "";
  byId("which").value = `${chosen ? edits.turns.indexOf(chosen) + 1 : "–"} of ${edits.turns.length}`;
  byId("turn").disabled = !chosen;
  timeline.show(edits.turns, edits.speakers, chosen);
  // Focus that is lost with its control would take the keyboard back to the top of the page.
  if (document.activeElement.matches("body, :disabled")) byId("timeline").focus({ preventScroll: true });
}

/** Rows are reused, so that focus stays where it is. */
function showSpeakers() {
  const list = byId("speakers");
  while (list.children.length > edits.speakers.length) list.lastElementChild.remove();
  edits.speakers.forEach((name, number) => {
    const row = list.children[number] ?? list.appendChild(byId("speaker-row").content.firstElementChild.cloneNode(true));
    const [sample, input, talk, merge] = row.children;
    const seconds = edits.turns.reduce((sum, t) => sum + (t.speaker === name) * (t.end - t.start), 0);
    const others = edits.speakers.filter((other) => other !== name);
    row.style.setProperty("--colour", colour(number));
    const playLabel = `Play a sample of ${name}`;
    Object.assign(sample, { textContent: `▶\ufe0e ${number + 1}`, title: playLabel, ariaLabel: playLabel });
    Object.assign(input, { value: name, ariaLabel: `Name of speaker ${number + 1}` });
    Object.assign(merge, { ariaLabel: `Merge ${name} into`, disabled: !others.length });
    merge.replaceChildren(new Option("Merge", ""), ...others.map((other) => new Option(`into ${other}`, other)));
    talk.textContent = clock(seconds);
    sample.onclick = () => playSample(name);
    input.onfocus = () => input.select();
    input.onchange = () => rename(name, input.value);
    merge.onchange = () => rename(name, merge.value);
  });
}

// Buttons and keys

const actions = {
  "play": () => (audio.paused ? play(audio.currentTime) : audio.pause()),
  "play-turn": () => chosen && play(chosen.start, chosen.end),
  "previous": () => step(-1),
  "next": () => step(1),
  "zoom-in": () => timeline.zoom(2),
  "zoom-out": () => timeline.zoom(0.5),
  "delete": () => change(),
  "undo": () => restored(edits.undo()),
  "redo": () => restored(edits.redo()),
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
  "[": () => chosen && resize(chosen, { start: audio.currentTime }),
  "]": () => chosen && resize(chosen, { end: audio.currentTime }),
  "+": actions["zoom-in"],
  "=": actions["zoom-in"],
  "-": actions["zoom-out"],
  "delete": actions.delete,
  "backspace": actions.delete,
  "s": split,
  "a": add,
  "n": () => reassign(edits.newSpeaker()),
  "r": () => document.querySelectorAll(".name")[edits.speakers.indexOf(chosen?.speaker)]?.focus(),
  "z": (event) => (event.shiftKey ? actions.redo() : actions.undo()),
};
for (let n = 1; n <= 9; n++) keys[n] = () => reassign(edits.speakers[n - 1]);

function actionFor(event) {
  const { target } = event;
  const key = event.key.toLowerCase();
  const isCommand = (event.ctrlKey && !event.altKey) || event.metaKey; // AltGr is both, and types [.
  if (isCommand && key === "s") return save;
  if (target.matches("input:not([type=range]), select")) {
    if (key === "escape") return () => (showSpeakers(), showTurn(), byId("timeline").focus());
    return key === "enter" && target.matches("input") && !event.isComposing && (() => byId("timeline").focus());
  }
  if (isCommand) return { z: keys.z, y: actions.redo }[key];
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
  byId(edge).addEventListener("change", ({ target }) => resize(chosen, { [edge]: target.valueAsNumber }));
}
byId("speaker").addEventListener("change", ({ target }) => reassign(target.value || edits.newSpeaker()));
byId("position").addEventListener("input", ({ target }) => seek(target.valueAsNumber));
for (const type of ["timeupdate", "pause"]) audio.addEventListener(type, followPlayback);
audio.addEventListener("play", function everyFrame() {
  followPlayback();
  if (!audio.paused) requestAnimationFrame(everyFrame);
});
addEventListener("beforeunload", (event) => {
  document.activeElement.blur(); // Takes in what is being typed.
  if (!isStored && edits.isUnsaved) event.preventDefault();
});

byId("recording").textContent = file.recording;
byId("position").max = file.seconds;
showAll();
if (edits.version !== file.version) {
  complain({ message: `${file.file} has been changed by something else.`, isConflict: true });
}

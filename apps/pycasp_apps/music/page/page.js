// Draws the three lists from the state in the address, and keeps up with the library.

import { get, linkPlaylist, lookUp } from "./api.js";
import { SongList, titlesOf } from "./list.js";
import { player, REMOVED, SKIP_SECONDS } from "./player.js";
import { change, read } from "./state.js";

const SONGS_A_PAGE = 100;
const TYPING_MS = 150;
const POLLING_MS = 2000;

const $ = (id) => document.getElementById(id);
const limits = $("limits").elements;

let library = {}; // What the server last said of it.
let queueRevision; // That of the library when the whole queue was last looked up.
let pageCount = 1;
let typing; // The timer for a pause in it.
const hasFiles = () => library.kind !== "msd";
const countSongs = (n) => `${n.toLocaleString()} song${n === 1 ? "" : "s"}`;

// Actions

const isSame = (a) => (b) => `${a}` === `${b}`;
const addSeed = (seed) => read().seeds.some(isSame(seed)) || change({ seeds: [...read().seeds, seed] });
const turnTo = (page) => change({ page: Math.max(1, Math.min(Math.round(page) || 1, pageCount)) });
const turnBy = (pages) => turnTo(Number(read().page) + pages);

function songList(element, more) {
  const list = new SongList(element, {
    // Only a single press of the button that shows a pause sign pauses.
    play(song, place, { target, detail }) {
      const isCurrent = list === lists.queue ? place === player.place : song.id === player.song?.id;
      if (isCurrent && detail < 2 && target.closest(".play")) player.toggle();
      else if (isCurrent) player.start();
      else if (hasFiles()) player.play(list.songs, place);
    },
    similar: (song) => change({ seeds: [["song", song.id]], view: "mix" }),
    artist: (song, place, { target }) => addSeed(["artist", target.textContent]),
    ...more,
  });
  return list;
}

const adding = { add: (song) => addSeed(["song", song.id]), enqueue: (song) => player.add(song) };
const lists = {
  library: songList($("songs"), adding),
  mix: songList($("recommendations"), adding),
  queue: songList($("queued"), { remove: (song, place) => player.remove(place) }),
};

// Drawing

// Gives a function that loads a list if its query or the library is new, dropping slower answers.
function filler(list, load) {
  let controller, loading, shown = {};
  async function refill(query, isNew, signal) {
    const { songs, note } = await load(query, signal).catch((error) => {
      if (!signal.aborted) shown.revision = null; // So the next poll tries again.
      return { songs: isNew ? [] : list.songs, note: error.message };
    });
    if (signal.aborted) return;
    list.show(songs, note, hasFiles());
    if (isNew) list.toTop();
    drawMarks();
  }
  return (query) => {
    const isNew = JSON.stringify(query) !== shown.query;
    if (isNew || library.revision !== shown.revision) {
      shown = { query: JSON.stringify(query), revision: library.revision };
      controller?.abort();
      controller = new AbortController();
      loading = refill(query, isNew, controller.signal);
    }
    return loading;
  };
}

const fillLibrary = filler(lists.library, async ({ q, page }, signal) => {
  const offset = (Math.max(1, Number.parseInt(page, 10) || 1) - 1) * SONGS_A_PAGE;
  const { answer: songs, total } = await get("songs", { q, offset, limit: SONGS_A_PAGE }, signal);
  pageCount = Math.max(1, Math.ceil(total / SONGS_A_PAGE));
  $("pages").hidden = pageCount === 1 && !offset;
  $("page-count").textContent = `of ${pageCount.toLocaleString()}`;
  $("page-before").ariaDisabled = !offset;
  $("page-after").ariaDisabled = offset + SONGS_A_PAGE >= total;
  return { songs, note: songs.length ? "" : total ? "There are not so many pages." : "No song matches." };
});

const fillMix = filler(lists.mix, async ({ seeds, ...others }, signal) => {
  const asked = seeds.filter(([field, id]) => field === "song" && /^\d+$/.test(id));
  const found = await lookUp(asked.map(([, id]) => id), signal);
  const songOf = (seed) => found[asked.indexOf(seed)];
  if (!signal.aborted) drawSeeds(seeds, seeds.map(songOf));
  const present = seeds.filter((seed) => seed[0] !== "song" || songOf(seed));
  if (!present.length) {
    const note = "Press \u2248 beside a song to find others like it. Press + to mix in more.";
    return { songs: [], note: seeds.length ? `This mix was made from songs that are no longer in the library. ${note}` : note };
  }
  const given = Object.entries(others).filter(([, value]) => value);
  const { answer: songs } = await get("recommend", [...present, ...given], signal);
  return { songs, note: songs.length ? "" : "No other song fits these limits." };
});

const button = (properties) => Object.assign(document.createElement("button"), properties);

// `songs` has the song of each seed that is one, if the library has it.
function drawSeeds(seeds, songs) {
  const found = songs.filter(Boolean);
  const titles = titlesOf(found);
  const labelOf = ([field, name], song) => (song ? titles[found.indexOf(song)] : field === "song" ? "Not in the library" : name);
  const focused = [...$("chips").querySelectorAll("button")].indexOf(document.activeElement);
  const chips = seeds.map((seed, place) =>
    button({
      textContent: labelOf(seed, songs[place]),
      title: "Take this out of the mix",
      onclick: () => change({ seeds: seeds.filter((other) => other !== seed) }),
    }),
  );
  $("seeds").replaceChildren(...chips);

  // On a touch screen, the artists' names in a row are too near its middle to be buttons.
  const offers = [...new Set(found.flatMap(({ artists }) => artists))].filter((name) => !seeds.some(isSame(["artist", name])));
  $("offers").replaceChildren(...offers.map((name) => button({ textContent: name, title: "Add this artist to the mix", onclick: () => addSeed(["artist", name]) })));
  if (focused >= 0) (chips[focused] ?? chips.at(-1) ?? limits.top).focus();
}

function drawMarks() {
  const { seeds } = read();
  for (const list of [lists.library, lists.mix]) {
    list.mark("current", ({ id }) => id === player.song?.id);
    list.mark("seed", ({ id }) => seeds.some(isSame(["song", id])));
  }
  $("play-mix").disabled = !lists.mix.songs.length;
  linkPlaylist($("save-mix"), lists.mix.songs);
}

function drawQueue() {
  const saved = player.queue.filter(({ trouble }) => trouble !== REMOVED);
  const note = saved.length < player.queue.length ? "Save M3U leaves out the songs that are no longer in the library." : "";
  lists.queue.show(player.queue, player.queue.length ? note : "What you play is listed here.", true);
  lists.queue.mark("current", (song, place) => place === player.place);
  lists.queue.mark("lost", (song) => Boolean(song.trouble));
  $("queue-count").textContent = player.queue.length || "";
  $("clear-queue").ariaDisabled = !player.queue.length;
  $("earlier").hidden = !player.earlier.length;
  $("earlier-count").textContent = countSongs(player.earlier.at(-1)?.queue.length ?? 0);
  linkPlaylist($("save-queue"), saved);
  drawMarks();
}

function draw() {
  const { q, page, view, seeds, top, max_per_artist, other_artists } = read();
  const focused = document.activeElement;
  clearTimeout(typing);
  document.body.dataset.view = Object.hasOwn(lists, view) ? view : "library";
  if (focused.closest("section") && !focused.offsetParent) lists[document.body.dataset.view].focus();
  for (const tab of document.querySelectorAll("nav button")) tab.ariaCurrent = tab.value === document.body.dataset.view;
  $("search").value = q;
  $("page").value = page;
  $("seed-count").textContent = seeds.length || "";
  limits.top.value = top;
  limits.max_per_artist.value = max_per_artist;
  limits.other_artists.checked = Boolean(other_artists);
  fill();
}

function fill() {
  const { q, page, view, ...mix } = read();
  return Promise.all([fillLibrary({ q, page }), fillMix(mix)]);
}

async function poll() {
  try {
    ({ answer: library } = await get("library"));
    $("about").textContent = `${library.name} · ${countSongs(library.songs)}`;
    document.body.dataset.kind = library.kind;
    player.resume();
    fill();
    await player.refresh(library.revision !== queueRevision);
    queueRevision = library.revision;
  } catch (error) {
    $("about").textContent = error.message;
  }
  setTimeout(poll, POLLING_MS);
}

// Events

function search() {
  clearTimeout(typing);
  if ($("search").value !== read().q) change({ q: $("search").value, page: 1 }, "typing");
}
$("search").oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(search, TYPING_MS);
};
$("search").onkeydown = ({ key }) => {
  if (key !== "Enter" && key !== "ArrowDown") return;
  search();
  fill().then(() => lists.library.focus());
};
$("page").onchange = () => turnTo($("page").valueAsNumber);
$("page-before").onclick = () => turnBy(-1);
$("page-after").onclick = () => turnBy(1);
$("limits").onchange = () => {
  const { top, max_per_artist, other_artists } = limits;
  change({ top: top.value, max_per_artist: max_per_artist.value, other_artists: other_artists.checked ? "1" : "" });
};
$("play-mix").onclick = () => player.play(lists.mix.songs, 0);
$("clear-queue").onclick = () => player.clear();
$("undo").onclick = () => {
  player.undo();
  if ($("earlier").hidden) lists.queue.focus();
};
document.querySelector("nav").onclick = ({ target }) => change({ view: target.closest("button").value });

function goTo(view) {
  change({ view }, "moving");
  lists[view].focus();
}

const SHORTCUTS = {
  "/": () => (goTo("library"), $("search").select(), $("search").focus()),
  "?": () => $("keys").togglePopover(),
  1: () => goTo("library"),
  2: () => goTo("mix"),
  3: () => goTo("queue"),
  "[": () => turnBy(-1),
  "]": () => turnBy(1),
  u: () => player.undo(),
  k: () => player.toggle(),
  n: () => player.next(),
  p: () => player.previous(),
  j: () => player.skip(-SKIP_SECONDS),
  l: () => player.skip(SKIP_SECONDS),
};
addEventListener("keydown", (event) => {
  const isTyping = event.target.matches("#search, #page, select");
  const shortcut = SHORTCUTS[event.key.toLowerCase()];
  if (!shortcut || isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  shortcut();
});

addEventListener("popstate", draw);
player.addEventListener("change", drawQueue);
drawQueue();
await poll();
draw();
if (document.activeElement === document.body && matchMedia("(pointer: fine)").matches) $("search").focus();

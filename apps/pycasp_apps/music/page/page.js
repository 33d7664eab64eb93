// Draws the three lists from the state in the address, and keeps up with the library.

import { get, linkPlaylist } from "./api.js";
import { SongList } from "./list.js";
import { player, SKIP_SECONDS } from "./player.js";
import { change, read } from "./state.js";

const SONGS_A_PAGE = 100;
const TYPING_MS = 150;
const POLLING_MS = 2000;

const $ = (id) => document.getElementById(id);
const limits = $("limits").elements;

let library = {}; // What the server last said of it.
let pageCount = 1;
let typing; // The timer for a pause in it.
const hasFiles = () => library.kind !== "msd";

// Actions

const isSame = (a) => (b) => `${a}` === `${b}`;
const addSeed = (seed) => read().seeds.some(isSame(seed)) || change({ seeds: [...read().seeds, seed] });
const turnTo = (page) => change({ page: Math.max(1, Math.min(Math.round(page) || 1, pageCount)) });
const turnBy = (pages) => turnTo(Number(read().page) + pages);

function songList(element, more) {
  const list = new SongList(element, {
    play(song, place) {
      const isCurrent = list === lists.queue ? place === player.place : song.id === player.song?.id;
      if (isCurrent) player.toggle();
      else if (hasFiles()) player.play(list.songs, place);
    },
    similar: (song) => change({ seeds: [["song", song.id]], view: "mix" }),
    artist: (song, place, button) => addSeed(["artist", button.textContent]),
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
  await drawSeeds(seeds, signal);
  if (!seeds.length) {
    return { songs: [], note: "Press \u2248 beside a song to find others like it. Press + or an artist's name to mix in more." };
  }
  const given = Object.entries(others).filter(([, value]) => value);
  const { answer: songs } = await get("recommend", [...seeds, ...given], signal);
  return { songs, note: songs.length ? "" : "No other song fits these limits." };
});

async function drawSeeds(seeds, signal) {
  const titleOf = (id) =>
    get(`songs/${Number(id)}`, [], signal).then(({ answer }) => answer.title, () => `Song ${id}`);
  const labels = await Promise.all(seeds.map(([field, value]) => (field === "song" ? titleOf(value) : value)));
  if (signal.aborted) return;
  const focused = [...$("seeds").children].indexOf(document.activeElement);
  const chips = seeds.map((seed, place) =>
    Object.assign(document.createElement("button"), {
      textContent: labels[place],
      title: "Take this out of the mix",
      onclick: () => change({ seeds: seeds.filter((other) => other !== seed) }),
    }),
  );
  $("seeds").replaceChildren(...chips);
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
  lists.queue.show(player.queue, player.queue.length ? "" : "What you play is listed here.", true);
  lists.queue.mark("current", (song, place) => place === player.place);
  lists.queue.mark("lost", (song) => Boolean(song.isLost));
  $("queue-count").textContent = player.queue.length || "";
  $("clear-queue").ariaDisabled = !player.queue.length;
  linkPlaylist($("save-queue"), player.queue);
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
    $("about").textContent = `${library.name} · ${library.songs.toLocaleString()} song${library.songs === 1 ? "" : "s"}`;
    document.body.dataset.kind = library.kind;
    player.resume();
    fill();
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

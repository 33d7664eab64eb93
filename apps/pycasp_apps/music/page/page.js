// Tags come from people's files, so they only ever reach the page through textContent.

const SONGS_SHOWN = 100;
const RECOMMENDATIONS_SHOWN = 20;
const TYPING_MS = 150;

const $ = (id) => document.getElementById(id);
const player = $("player");

let seeds = []; // The query: each is {field: "song" or "artist", value, label}.
let queue = []; // The song that is playing, and those after it in its list.
let hasSound = true;

async function get(path, parameters = [], signal = undefined) {
  const response = await fetch(`api/${path}?${new URLSearchParams(parameters)}`, { signal });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

// Gives a function that fills a list, and drops any slower answer to an earlier call.
function filler(list, note) {
  let controller;
  return async (load, describe) => {
    controller?.abort();
    const { signal } = (controller = new AbortController());
    let songs = [];
    let message;
    try {
      songs = await load(signal);
      message = describe(songs.length);
    } catch (error) {
      message = error instanceof TypeError ? "The server does not answer." : error.message;
    }
    if (signal.aborted) return;
    list.replaceChildren(...songs.map((song, place) => row(song, songs.slice(place))));
    list.parentElement.scrollTop = 0;
    note.textContent = message;
    markPlaying();
  };
}

const fillSongs = filler($("songs"), $("songs-note"));
const fillRecommendations = filler($("recommendations"), $("recommendations-note"));

function row(song, onwards) {
  const item = $("song").content.firstElementChild.cloneNode(true);
  const part = (selector) => item.querySelector(selector);
  const seconds = Math.round(song.seconds);
  const seed = { field: "song", value: song.id, label: song.title };
  item.dataset.id = song.id;
  part(".title").textContent = song.title;
  part(".title").title = song.path;
  part(".artist").textContent = song.artist;
  part(".album").textContent = song.album;
  part(".length").textContent = `${Math.floor(seconds / 60)}:${`${seconds % 60}`.padStart(2, "0")}`;
  part(".score").hidden = song.score === undefined;
  part(".score meter").value = song.score ?? 0;
  part(".score span").textContent = song.score?.toFixed(2);
  part(".play").hidden = !hasSound;
  part(".play").ariaLabel = `Play or pause ${song.title}`;
  part(".play").onclick = () => (queue[0]?.id === song.id ? toggle() : play(onwards));
  part(".artist").onclick = () => ask([{ field: "artist", value: song.artist, label: song.artist }]);
  part(".similar").onclick = () => ask([seed]);
  part(".add").onclick = () => ask([...seeds.filter(({ value }) => value !== song.id), seed]);
  return item;
}

function search() {
  const parameters = { q: $("search").value, limit: SONGS_SHOWN };
  fillSongs(
    (signal) => get("songs", parameters, signal),
    (count) => ({ 0: "No song matches.", [SONGS_SHOWN]: "Type more to see others." })[count] ?? "",
  );
}

function ask(newSeeds) {
  seeds = newSeeds;
  $("seeds").replaceChildren(...seeds.map(chip));
  const parameters = [
    ...seeds.map(({ field, value }) => [field, value]),
    ["top", RECOMMENDATIONS_SHOWN],
    ["other_artists", $("other-artists").checked],
    ["max_per_artist", $("max-per-artist").value],
  ];
  const none = seeds.length
    ? "No other song fits these limits."
    : "Press Similar beside a song, or an artist's name. Press + to mix in more songs.";
  fillRecommendations(
    (signal) => (seeds.length ? get("recommend", parameters, signal) : []),
    (count) => (count ? "" : none),
  );
}

function chip(seed) {
  const button = document.createElement("button");
  button.textContent = seed.label;
  button.title = "Take this out of the query";
  button.onclick = () => ask(seeds.filter((other) => other !== seed));
  return button;
}

function play(songs) {
  queue = songs;
  $("playing-title").textContent = songs[0].title;
  $("playing-artist").textContent = songs[0].artist;
  player.parentElement.hidden = false;
  player.src = `api/songs/${songs[0].id}/audio`;
  toggle();
}

function toggle() {
  if (player.paused) player.play().catch(() => {}); // The error event tells of it.
  else player.pause();
}

function markPlaying() {
  const id = player.paused || player.error ? undefined : `${queue[0].id}`;
  for (const item of document.querySelectorAll("li")) {
    item.classList.toggle("playing", item.dataset.id === id);
  }
}

let typing;
$("search").oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(search, TYPING_MS);
};
$("limits").onchange = () => ask(seeds);
player.onplay = player.onpause = markPlaying;
player.onended = () => queue.length > 1 && play(queue.slice(1));
player.onerror = () => {
  $("playing-artist").textContent = "Its file has gone, or this browser cannot play its format.";
  markPlaying();
};

ask([]);
try {
  const { name, songs, kind } = await get("library");
  $("about").textContent = `${name} · ${songs.toLocaleString()} song${songs === 1 ? "" : "s"}`;
  hasSound = kind === "audio";
} finally {
  search();
}

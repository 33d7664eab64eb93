// A list of songs. It is one stop for Tab, and the arrows move within it.
// Tags come from people's files, so they only ever reach the page as text.

const ROWS_A_PAGE = 10;
const SHORTCUTS = { s: ".similar", "+": ".add", "=": ".add", q: ".enqueue", Delete: ".remove" };

export function clock(seconds) {
  const whole = Math.floor(seconds);
  return `${Math.floor(whole / 60)}:${`${whole % 60}`.padStart(2, "0")}`;
}

// Each song's title. Songs that would look the same get their track's number, or their file's name.
export function titlesOf(songs) {
  const look = (song) => JSON.stringify([song.title, song.artist, song.album]);
  const alike = new Map(songs.map((song) => [look(song), []]));
  for (const song of songs) alike.get(look(song)).push(song);
  const marks = [({ track }) => track && `track ${track}`, ({ path }) => path.split("/").at(-1), ({ path }) => path];
  return songs.map((song) => {
    const others = alike.get(look(song)).filter(({ id }) => id !== song.id);
    const mark = others.length && marks.find((of) => of(song) && others.every((other) => of(other) !== of(song)));
    return mark ? `${song.title} (${mark(song)})` : song.title;
  });
}

// A song without a picture gets a colour, which its album shares.
export function showCover(element, song, hasFiles) {
  const name = `${song.artist}${song.album}` || song.title;
  const hue = [...name].reduce((sum, letter) => (sum * 31 + letter.codePointAt(0)) % 65521, 0) % 360;
  const image = element.querySelector("img");
  element.style.setProperty("--hue", hue);
  image.classList.remove("loaded");
  image.onload = () => image.classList.add("loaded");
  if (hasFiles) image.src = `api/songs/${song.id}/cover`;
}

const buttonsOf = (row) => [...row.querySelectorAll("button")].filter((each) => each.offsetParent);

export class SongList {
  songs = [];
  #element;
  #actions;
  #stop = null; // The button that Tab comes to.

  // Each action is named after a button's class, and is given the song, its place and the click.
  constructor(element, actions) {
    this.#element = element;
    this.#actions = actions;
    element.onclick = (event) => this.#press(event);
    element.onkeydown = (event) => this.#key(event);
    element.addEventListener("focusin", ({ target }) => this.#stopAt(target));
  }

  // The focus stays with its song if that is still there, and otherwise at its place.
  show(songs, note, hasFiles) {
    this.#element.nextElementSibling.textContent = note;
    if (JSON.stringify(songs) === JSON.stringify(this.songs)) return;
    const hadFocus = this.#element.contains(document.activeElement);
    const before = hadFocus ? this.#placeOf(this.#stop) : 0;
    const kind = hadFocus ? this.#stop.classList[0] : "play";
    const id = hadFocus && this.songs[before].id;
    const same = songs[before]?.id === id ? before : songs.findIndex((song) => song.id === id);

    this.songs = [...songs];
    this.#element.replaceChildren(...titlesOf(songs).map((title, place) => this.#row(songs[place], title, hasFiles)));
    const row = this.#element.children[same >= 0 ? same : Math.min(before, songs.length - 1)];
    this.#stopAt(row?.querySelector(`.${kind}`) ?? row?.querySelector("button"));
    if (hadFocus) this.focus();
  }

  focus() {
    const section = this.#element.closest("section");
    section.tabIndex = -1;
    (this.#stop ?? section).focus();
  }

  toTop() {
    this.#element.closest(".scroll").scrollTop = 0;
    if (this.#element.contains(document.activeElement)) this.#element.querySelector("button").focus();
  }

  mark(name, test) {
    [...this.#element.children].forEach((row, place) => row.classList.toggle(name, test(this.songs[place], place)));
  }

  #row(song, title, hasFiles) {
    const row = document.getElementById("song").content.firstElementChild.cloneNode(true);
    const part = (selector) => row.querySelector(selector);
    part(".title").textContent = title;
    part(".title").title = song.path;
    const credits = [song.composer, song.album_artist].filter((name) => !song.artist.includes(name));
    part(".album").textContent = [...new Set([song.album, ...credits])].filter(Boolean).join(" \u00b7 ");
    part(".trouble").textContent = song.trouble;
    part(".length").textContent = clock(Math.round(song.seconds));
    part(".score").textContent = song.score?.toFixed(2);
    part(".play").ariaLabel = `Play ${[title, song.artist].filter(Boolean).join(" by ")}`;
    showCover(part(".cover"), song, hasFiles);
    for (const name of song.artists) {
      const button = part(".artists").appendChild(document.createElement("button"));
      Object.assign(button, { className: "artist", textContent: name, title: "Add this artist to the mix" });
    }
    for (const button of row.querySelectorAll("button")) {
      button.tabIndex = -1;
      if (!(button.classList[0] in this.#actions)) button.remove();
    }
    return row;
  }

  #placeOf(element) {
    return [...this.#element.children].indexOf(element.closest("li"));
  }

  #stopAt(button) {
    if (this.#stop) this.#stop.tabIndex = -1;
    this.#stop = button;
    if (button) button.tabIndex = 0;
  }

  // A song's title plays it, as its cover does.
  #press(event) {
    const { target } = event;
    const button = target.closest("button") ?? target.closest("li")?.querySelector(".play");
    if (!button) return;
    const place = this.#placeOf(button);
    this.#actions[button.classList[0]](this.songs[place], place, event);
  }

  #key(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const { key, target } = event;
    const rows = [...this.#element.children];
    const place = this.#placeOf(target);
    const down = { ArrowUp: -1, ArrowDown: 1, PageUp: -ROWS_A_PAGE, PageDown: ROWS_A_PAGE, Home: -place, End: rows.length }[key];
    const right = { ArrowLeft: -1, ArrowRight: 1 }[key];
    const shortcut = SHORTCUTS[key] ?? SHORTCUTS[key.toLowerCase()];
    if (down !== undefined) {
      const row = rows[Math.max(0, Math.min(place + down, rows.length - 1))];
      (row.querySelector(`.${target.classList[0]}`) ?? row.querySelector("button")).focus();
    } else if (right) {
      const buttons = buttonsOf(rows[place]);
      buttons[buttons.indexOf(target) + right]?.focus();
    } else if (shortcut) {
      rows[place].querySelector(shortcut)?.click();
    } else {
      return;
    }
    event.preventDefault();
  }
}

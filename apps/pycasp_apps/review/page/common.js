// What the parts of the page share.

// The first eight can be told apart with any common colour blindness (after Okabe and Ito).
const COLOURS = ["#56b4e9", "#e69f00", "#2fb891", "#cc79a7", "#d9cd3a", "#ec7a3a", "#8f9bea", "#a3a3a3"];

export const byId = (id) => document.getElementById(id);
export const colour = (number) => COLOURS[number] ?? `hsl(${number * 137.5} 55% 65%)`;
export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

/** Names reach the page only through this and `value`, and so only ever as text. */
export function element(tag, text = "", properties = {}) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
}

export function clock(seconds, decimals = 0) {
  const scale = 10 ** decimals;
  const ticks = Math.floor(seconds * scale + 1e-6);
  const minutes = Math.floor(ticks / scale / 60);
  const rest = ((ticks % (60 * scale)) / scale).toFixed(decimals).padStart(decimals ? 3 + decimals : 2, "0");
  if (minutes < 60) return `${minutes}:${rest}`;
  return `${Math.floor(minutes / 60)}:${String(minutes % 60).padStart(2, "0")}:${rest}`;
}

/** The seconds in a time such as 1:02:03.5, 2:03 or 123,5. Anything else is NaN. */
export function parseClock(text) {
  const isTime = /^(\d+:){0,2}(\d+[.,]?\d*|[.,]\d+)$/.test(text.trim());
  return isTime ? text.replace(",", ".").split(":").reduce((sum, part) => 60 * sum + Number(part), 0) : NaN;
}

export const shared = (a, b) => Math.min(a.end, b.end) - Math.max(a.start, b.start);

export async function request(method, path, body, as = "json") {
  const options = { method, headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(`api/${path}`, options).catch(() => {
    throw new Error("pycasp review has stopped. Start it again and open its new address. Your edits will be there.");
  });
  if (response.ok) return response[as]();
  const { error } = await response.json().catch(() => ({ error: "pycasp review failed. Its terminal says why." }));
  throw Object.assign(new Error(error), { isConflict: response.status === 409 });
}

const problems = new Map();

/** Keeps a problem in view until its topic is reported again, with another problem or with none. */
export function report(topic, problem) {
  if (problem) problems.set(topic, problem);
  else if (!problems.delete(topic)) return;
  const all = [...problems.values()];
  const texts = all.map(({ message, isConflict }) => (isConflict ? `${message} Your edits are not saved in it.` : message));
  byId("problem-text").replaceChildren(...[...new Set(texts)].map((text) => element("p", text)));
  byId("save-copy").hidden = byId("take-theirs").hidden = !all.some(({ isConflict }) => isConflict);
  byId("problem").hidden = !all.length;
}

/** A text box whose value takes effect when it loses focus. Redrawing never replaces typed text. */
export function field(input, onTyped) {
  input.takeTyping = () => {
    const typed = input.value;
    if (typed === input.shown) return;
    input.value = input.shown;
    onTyped(typed);
  };
  input.show = (value) => {
    if (input.shown !== String(value)) input.value = input.shown = String(value);
  };
  for (const type of ["change", "blur"]) input.addEventListener(type, input.takeTyping);
}

/**
 * Makes a button open a menu of `choices()`, which are [text, action, isCurrent]. A <select> would
 * act on each choice that the arrow keys pass.
 */
export function menuButton(button, choices) {
  const menu = byId("menu");
  button.addEventListener("click", () => {
    const items = choices().map(([text, action, isCurrent = false]) => {
      const onclick = () => (menu.close(), action());
      return element("button", text, { role: "menuitem", dir: "auto", autofocus: isCurrent, onclick });
    });
    menu.firstElementChild.replaceChildren(...items);
    menu.onclick = ({ target }) => target === menu && menu.close(); // That is, outside it.
    menu.onkeydown = (event) => {
      const at = items.indexOf(document.activeElement);
      const next = { ArrowDown: at + 1, ArrowUp: Math.max(at, 0) - 1, Home: 0, End: -1 }[event.key];
      if (event.key === "Tab") menu.close();
      if (next === undefined) return;
      event.preventDefault();
      items.at(next % items.length).focus();
    };
    const { left, top, bottom } = button.getBoundingClientRect();
    Object.assign(menu.style, { left: 0, top: 0 });
    menu.showModal();
    const [width, height] = [menu.offsetWidth, menu.offsetHeight];
    menu.style.left = `${clamp(left, 0, innerWidth - width - 8)}px`;
    menu.style.top = `${bottom + height < innerHeight ? bottom : Math.max(top - height, 0)}px`;
  });
  button.addEventListener("keydown", (event) => {
    if (!["ArrowDown", "ArrowUp"].includes(event.key)) return;
    event.preventDefault();
    button.click();
  });
}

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

export async function request(method, path, body) {
  const options = { method, headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(`api/${path}`, options).catch(() => {
    throw new Error("pycasp review has stopped. Start it again, and your edits will still be here.");
  });
  const answer = await response.json();
  if (!response.ok) throw Object.assign(new Error(answer.error), { isConflict: response.status === 409 });
  return answer;
}

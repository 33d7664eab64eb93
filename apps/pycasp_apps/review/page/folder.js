// The list of a folder's recordings, and the search of their transcripts.

import { byId, clock, element, request } from "./common.js";

const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

function row(href, ...cells) {
  const item = element("li");
  item.appendChild(element("a", "", { href })).append(...cells);
  return item;
}

async function list() {
  const { name, recordings } = await request("GET", "recordings");
  document.title = `${(byId("name").textContent = name)} - PyCASP review`;
  const rows = recordings.map(({ id, name, state }) => {
    const badge = element("span", state, { className: "state" });
    badge.dataset.state = state;
    return row(`${id}/`, element("b", name, { dir: "auto" }), badge);
  });
  return [rows, `${counted(rows.length, "recording")}.`];
}

async function search(query) {
  const { count, hits } = await request("GET", `search?${query}`);
  const rows = hits.map(({ id, file, start, speaker, text }) => {
    const said = element("p", `${speaker ? `${speaker}: ` : ""}${text}`, { dir: "auto" });
    return row(`${id}/#${start}`, element("b", file, { dir: "auto" }), element("time", clock(start)), said);
  });
  return [rows, `${counted(count, "passage")}${count > rows.length ? `. These are the first ${rows.length}` : ""}.`];
}

/** The search is kept in the address, so that Back returns to its hits. */
async function show() {
  const asked = location.search;
  const query = new URLSearchParams(asked);
  [byId("words").value, byId("who").value] = [query.get("words"), query.get("speaker")];
  const found = query.get("words")?.trim() ? search(query) : list();
  const [rows, status] = await found.catch((error) => [[], error.message]);
  if (asked !== location.search) return;
  byId("rows").replaceChildren(...rows);
  byId("status").textContent = status;
}

byId("search").addEventListener("submit", (event) => {
  event.preventDefault();
  history.pushState(null, "", `?${new URLSearchParams({ words: byId("words").value, speaker: byId("who").value })}`);
  show();
});
byId("words").addEventListener("input", ({ target }) => target.value || byId("search").requestSubmit());
for (const type of ["popstate", "pageshow"]) addEventListener(type, show);

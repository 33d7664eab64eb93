// The server's JSON API.

export const addressOf = (path, parameters = []) => `api/${path}?${new URLSearchParams(parameters)}`;

// Gives the answer, and how many songs there are in all if it is one page of them.
export async function get(path, parameters, signal) {
  let response;
  try {
    response = await fetch(addressOf(path, parameters), { signal });
  } catch {
    throw new Error("The server does not answer. This page will go on when it does.");
  }
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return { answer, total: Number(response.headers.get("X-Total-Count")) };
}

// What the library now has for each of these ids: a song, or null.
export async function lookUp(ids, signal) {
  return ids.length ? (await get("queue", ids.map((id) => ["song", id]), signal)).answer : [];
}

// Makes a link download these songs. With none, it is no link.
export function linkPlaylist(link, songs) {
  if (songs.length) link.href = addressOf("playlist", songs.map(({ id }) => ["song", id]));
  else link.removeAttribute("href");
}

// What is searched for and asked about. It lives in the address, so it can be reloaded or shared.

const DEFAULTS = { q: "", page: "1", top: "20", max_per_artist: "", other_artists: "", view: "library" };
const SEED_FIELDS = ["song", "artist"];

// A value for each default, and `seeds`, in which each is [field, value].
export function read() {
  const given = new URLSearchParams(location.search);
  const values = Object.entries(DEFAULTS).map(([name, usual]) => [name, given.get(name) ?? usual]);
  return { ...Object.fromEntries(values), seeds: [...given].filter(([field]) => SEED_FIELDS.includes(field)) };
}

// Back undoes it. A run of changes of one `kind`, such as typing, is undone as one.
export function change(changes, kind = null) {
  const { seeds, ...values } = { ...read(), ...changes };
  const unusual = Object.entries(values).filter(([name, value]) => `${value}` !== DEFAULTS[name]);
  const address = new URL(location.pathname, location);
  address.search = new URLSearchParams([...unusual, ...seeds]);
  if (address.href !== location.href) {
    history[kind && kind === history.state ? "replaceState" : "pushState"](kind, "", address);
  }
  dispatchEvent(new Event("popstate"));
}

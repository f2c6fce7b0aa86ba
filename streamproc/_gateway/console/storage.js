// What the console keeps in its tab through a reload. Two servers under one origin have different paths.

const itemOf = (name) => `streamproc.${name}:${location.pathname}`;

/** Null if there is none, or if the browser blocks storage, which makes any access throw. */
export function load(name) {
  try {
    return sessionStorage.getItem(itemOf(name));
  } catch {
    return null;
  }
}

/** Stores `text`, or removes the item if that is null. Returns false if storage is blocked or full. */
export function store(name, text) {
  try {
    sessionStorage.removeItem(itemOf(name));
    if (text !== null) sessionStorage.setItem(itemOf(name), text);
    return true;
  } catch {
    return false;
  }
}

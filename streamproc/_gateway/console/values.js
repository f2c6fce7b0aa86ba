// Results as text: JSON, but with arrays in their shape, and every number as it is.

import { NDArray } from "./streamproc.js";

const MAX_CHARACTERS = 4000;

class Complex {
  constructor(real, imaginary) { this.text = `${real}${imaginary < 0 ? "" : "+"}${imaginary}j`; }
}

/** Reads only as much of a large value as can be shown. */
export function asText(value) {
  let text = "";
  for (const piece of pieces(value)) {
    text += piece;
    if (text.length > MAX_CHARACTERS) return `${text.slice(0, MAX_CHARACTERS)}…`;
  }
  return text;
}

function* pieces(value) {
  if (value instanceof NDArray) yield* pieces(nested(value, MAX_CHARACTERS));
  else if (value instanceof Complex) yield value.text;
  else if (value instanceof Uint8Array) yield `<${value.length} bytes>`;
  else if (typeof value === "string") yield JSON.stringify(value.slice(0, MAX_CHARACTERS));
  else if (typeof value !== "object" || value === null) yield String(value ?? null);
  else {
    const isList = Array.isArray(value);
    let separator = "";
    yield isList ? "[" : "{";
    for (const [key, item] of isList ? value.entries() : Object.entries(value)) {
      yield isList ? separator : `${separator}${JSON.stringify(key)}:`;
      yield* pieces(item);
      separator = ",";
    }
    yield isList ? "]" : "}";
  }
}

/** The array as lists in lists, of about `most` items in all. */
export function nested(array, most = Infinity) {
  const read = reader(array);
  let [at, made] = [0, 0];
  function level(depth) {
    made += 1;
    if (depth === array.shape.length) return read(at++);
    const items = [];
    while (items.length < array.shape[depth] && made < most) items.push(level(depth + 1));
    return items;
  }
  return level(0);
}

function reader({ data, dtype }) {
  const view = new DataView(data.buffer, data.byteOffset, data.byteLength);
  const [order, kind, size] = [dtype[0], dtype[1], Number(dtype.slice(2))];
  const get = (type, bytes, at) => view[`get${type}${8 * bytes}`]?.(at * bytes, order !== ">") ?? "?";
  function float(bytes, at) {
    const value = get("Float", bytes, at);
    if (bytes !== 4) return value;
    // The fewest digits that mean the same float32, as numpy prints it.
    const rounded = [6, 7, 8, 9].map((digits) => Number(value.toPrecision(digits)));
    return rounded.find((each) => Math.fround(each) === value) ?? value;
  }
  function integer(at) {
    const value = get(`${size === 8 ? "Big" : ""}${kind === "u" ? "Uint" : "Int"}`, size, at);
    return Number.isSafeInteger(Number(value)) ? Number(value) : value;
  }
  if (kind === "b") return (at) => data[at] !== 0;
  if (kind === "c") return (at) => new Complex(float(size / 2, 2 * at), float(size / 2, 2 * at + 1));
  return kind === "f" ? (at) => float(size, at) : integer;
}

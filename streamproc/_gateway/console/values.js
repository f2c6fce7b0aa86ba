// Frames and results as text, and back: JSON, but with arrays in their shape, and every number as it is.

import { Float, NDArray } from "./streamproc.js";

const MAX_CHARACTERS = 4000;

class Complex {
  constructor(real, imaginary) { this.text = `${real}${imaginary < 0 ? "" : "+"}${imaginary}j`; }
}

/** Reads JSON as Python does: a number with a point or an exponent is a float, and an int is exact. */
export function fromText(text) {
  JSON.parse(text); // so that a mistake is reported at its place in the user's own text
  const numbers = [];
  const indexed = text.replace(/"(?:[^"\\]|\\.)*"|-?\d[\d.eE+-]*/g, (token) => (
    token[0] === '"' ? token : numbers.push(/[.eE]/.test(token) ? new Float(token) : BigInt(token)) - 1
  ));
  return JSON.parse(indexed, (_, value) => (typeof value === "number" ? numbers[value] : value));
}

/** Reads only as much of a large value as can be shown. */
export function asText(value, most = MAX_CHARACTERS) {
  let text = "";
  for (const piece of pieces(value)) {
    text += piece;
    if (text.length > most) return `${text.slice(0, most)}…`;
  }
  return text;
}

function floatText(value) {
  const text = Object.is(value, -0) ? "-0" : String(value);
  return /^-?\d+$/.test(text) ? `${text}.0` : text;
}

function* pieces(value) {
  if (value instanceof NDArray) yield* pieces(nested(value, MAX_CHARACTERS));
  else if (value instanceof Float) yield floatText(+value);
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
function nested(array, most) {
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
    if (bytes !== 4 || !value) return value;
    // The fewest digits that mean the same float32, as numpy prints it.
    const rounded = [6, 7, 8, 9].map((digits) => Number(value.toPrecision(digits)));
    return rounded.find((each) => Math.fround(each) === value) ?? value;
  }
  function integer(at) {
    const value = get(`${size === 8 ? "Big" : ""}${kind === "u" ? "Uint" : "Int"}`, size, at);
    return Number.isSafeInteger(Number(value)) ? Number(value) : value;
  }
  const asFloat = (value) => (Number.isInteger(value) ? new Float(value) : value);
  if (kind === "b") return (at) => data[at] !== 0;
  if (kind === "c") return (at) => new Complex(float(size / 2, 2 * at), float(size / 2, 2 * at + 1));
  return kind === "f" ? (at) => asFloat(float(size, at)) : integer;
}

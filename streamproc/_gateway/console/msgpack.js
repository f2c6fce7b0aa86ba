// msgpack, with numeric arrays as ext type 1: the list [numpy dtype, shape, bytes in C order].

const ARRAY_EXT = 1;
const TYPED = {
  "|u1": Uint8Array, "|i1": Int8Array, "<u2": Uint16Array, "<i2": Int16Array,
  "<u4": Uint32Array, "<i4": Int32Array, "<u8": BigUint64Array, "<i8": BigInt64Array,
  "<f2": globalThis.Float16Array, "<f4": Float32Array, "<f8": Float64Array,
};
const utf8 = new TextEncoder();
const text = new TextDecoder("utf-8", { ignoreBOM: true });

const bytesOf = (view) => new Uint8Array(view.buffer, view.byteOffset, view.byteLength);

function dtypeOf(data) {
  if (data instanceof Uint8ClampedArray) return "|u1";
  const dtype = Object.keys(TYPED).find((name) => TYPED[name] && data instanceof TYPED[name]);
  if (!dtype) throw new TypeError("an NDArray's data must be a typed array, such as a Float32Array");
  return dtype;
}

/** A numpy array. `data` is flat; for a dtype that JavaScript has no typed array for, it is the bytes. */
export class NDArray {
  constructor(data, shape = [data.length], dtype = dtypeOf(data)) {
    Object.assign(this, { data, shape, dtype });
  }
}

/** A number that is a float in Python even if it is whole, as 1.0 is. It works in arithmetic. */
export class Float extends Number {}

/** Bytes that are msgpack already. */
export class Raw {
  constructor(bytes) {
    this.bytes = bytes;
  }
}

class Writer {
  bytes = new Uint8Array(256);
  view = new DataView(this.bytes.buffer);
  length = 0;

  reserve(count) {
    if (this.length + count > this.bytes.length) {
      const larger = new Uint8Array(2 * this.length + count + 64);
      larger.set(this.bytes.subarray(0, this.length));
      [this.bytes, this.view] = [larger, new DataView(larger.buffer)];
    }
    return (this.length += count) - count;
  }

  tag(byte) {
    const at = this.reserve(1);
    this.bytes[at] = byte;
  }

  number(tag, type, size, value) {
    this.tag(tag);
    const at = this.reserve(size);
    this.view[`set${type}`](at, value);
  }

  raw(bytes) {
    const at = this.reserve(bytes.length);
    this.bytes.set(bytes, at);
  }

  header(count, fixedTag, fixedLimit, tag32) {
    if (count < fixedLimit) this.tag(fixedTag + count);
    else this.number(tag32, "Uint32", 4, count);
  }

  integer(value) {
    if (value >= -32 && value < 128) this.tag(Number(value));
    else if (value >= -(2 ** 31) && value < 2 ** 31) this.number(0xd2, "Int32", 4, Number(value));
    else if (value < -(2 ** 63) || value >= 2 ** 64) throw new RangeError(`${value} does not fit in 64 bits`);
    else if (value < 0) this.number(0xd3, "BigInt64", 8, BigInt(value));
    else this.number(0xcf, "BigUint64", 8, BigInt(value));
  }

  map(entries) {
    this.header(entries.length, 0x80, 16, 0xdf);
    for (const part of entries.flat()) this.write(part);
  }

  write(value) {
    if (value === null || value === undefined) this.tag(0xc0);
    else if (typeof value === "boolean") this.tag(value ? 0xc3 : 0xc2);
    else if (typeof value === "bigint" || Number.isSafeInteger(value)) this.integer(value);
    else if (typeof value === "number" || value instanceof Float) this.number(0xcb, "Float64", 8, value);
    else if (typeof value === "string") {
      const bytes = utf8.encode(value);
      this.header(bytes.length, 0xa0, 32, 0xdb);
      this.raw(bytes);
    } else if (value instanceof Raw) this.raw(value.bytes);
    else if (value instanceof ArrayBuffer) this.write(new Uint8Array(value));
    else if (value instanceof Uint8Array || value instanceof DataView) {
      this.number(0xc6, "Uint32", 4, value.byteLength);
      this.raw(bytesOf(value));
    } else if (ArrayBuffer.isView(value)) this.write(new NDArray(value));
    else if (value instanceof NDArray) {
      const body = encode([value.dtype, value.shape, bytesOf(value.data)]);
      this.number(0xc9, "Uint32", 4, body.length);
      this.tag(ARRAY_EXT);
      this.raw(body);
    } else if (Array.isArray(value)) {
      this.header(value.length, 0x90, 16, 0xdd);
      for (const item of value) this.write(item);
    } else if (value instanceof Map) this.map([...value]);
    else if ([Object.prototype, null].includes(Object.getPrototypeOf(value))) {
      this.map(Object.entries(value).filter(([, item]) => item !== undefined));
    } else {
      const hint = "use objects, lists, text, bytes (for a Blob, its arrayBuffer), numbers or typed arrays";
      throw new TypeError(`a ${value.constructor?.name} cannot be sent: ${hint}`);
    }
  }
}

export function encode(value) {
  const writer = new Writer();
  writer.write(value);
  return writer.bytes.subarray(0, writer.length);
}

// The types of tags 0xca to 0xd3, each with its size.
const NUMBERS = [
  ["Float32", 4], ["Float64", 8], ["Uint8", 1], ["Uint16", 2], ["Uint32", 4], ["BigUint64", 8],
  ["Int8", 1], ["Int16", 2], ["Int32", 4], ["BigInt64", 8],
];

/** With `exactFloats`, a float that is whole comes as a `Float`. */
export function decode(bytes, exactFloats = false) {
  const view = new DataView(bytes.buffer, bytes.byteOffset, bytes.byteLength);
  let at = 0;

  function advance(count) {
    if (at + count > bytes.length) throw new RangeError("the msgpack data ends early");
    return (at += count) - count;
  }
  const take = (count) => bytes.subarray(advance(count), at);
  const number = (type, size) => view[`get${type}`](advance(size));
  const count = (power) => number(`Uint${8 << power}`, 1 << power);
  const list = (length) => Array.from({ length }, read);
  // Unlike assignment, fromEntries takes "__proto__" as an ordinary key.
  const map = (length) => Object.fromEntries(Array.from({ length }, () => [read(), read()]));

  function extension(length) {
    const [ext, data] = [number("Int8", 1), take(length)];
    if (ext !== ARRAY_EXT) return { ext, data };
    const [dtype, shape, flat] = decode(data);
    // A copy, because a typed array must be aligned.
    return new NDArray(new (TYPED[dtype] ?? Uint8Array)(new Uint8Array(flat).buffer), shape, dtype);
  }

  function read() {
    const tag = bytes[advance(1)];
    if (tag < 0x80) return tag;
    if (tag < 0x90) return map(tag - 0x80);
    if (tag < 0xa0) return list(tag - 0x90);
    if (tag < 0xc0) return text.decode(take(tag - 0xa0));
    if (tag === 0xc0) return null;
    if (tag === 0xc1) throw new TypeError("0xc1 is no msgpack tag");
    if (tag < 0xc4) return tag === 0xc3;
    if (tag < 0xc7) return take(count(tag - 0xc4));
    if (tag < 0xca) return extension(count(tag - 0xc7));
    if (tag < 0xd4) {
      const value = number(...NUMBERS[tag - 0xca]);
      if (exactFloats && tag < 0xcc && Number.isInteger(value)) return new Float(value);
      return Number.isSafeInteger(Number(value)) ? Number(value) : value;
    }
    if (tag < 0xd9) return extension(1 << (tag - 0xd4));
    if (tag < 0xdc) return text.decode(take(count(tag - 0xd9)));
    if (tag < 0xde) return list(count(tag - 0xdb));
    if (tag < 0xe0) return map(count(tag - 0xdd));
    return tag - 0x100;
  }

  return read();
}

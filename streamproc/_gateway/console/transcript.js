// What was said in a stream, on one timeline through all its sessions, and kept through a reload.

import { load, store } from "./storage.js";

// Stands for speech that may be missing. Unlike a mark, it is also in the saved files.
const GAP = "[…]";

/** Its fields are plain data, since they are stored as JSON. */
export class Transcript {
  /** Segments `{text, start, end}`, and marks `{mark}` that say why the segments are interrupted. */
  entries = [];
  interim = "";
  /** The current session, and where on the timeline its own times start. */
  uid = null; offset = 0;
  /** On the timeline: the end of the audio that has been answered, and of the part without interim words. */
  heard = 0; settled = 0;
  /** The time of day at which `heard` last moved on, in milliseconds. */
  heardAt = 0;

  /** `name` is for the saved files. `source` tells apart streams that have the same name. */
  constructor(name, source) { Object.assign(this, { name, source }); }

  static suits(result) {
    const isSegment = (segment) => typeof segment?.text === "string" && Number.isFinite(+segment.start);
    const { final, interim } = Object(result);
    return typeof interim === "string" && Array.isArray(final) && final.every(isSegment);
  }

  /** With the words that are not final yet. */
  get segments() {
    return [...this.entries.filter(({ mark }) => !mark), ...(this.interim ? [this.#unfinished] : [])];
  }

  /** Where a stream that is sent in real time has got to. A viewer has no other way to place a session. */
  get heardByNow() { return this.entries.length ? this.heard + (Date.now() - this.heardAt) / 1000 : 0; }

  get #unfinished() {
    return { text: `${this.interim} ${GAP}`.trim(), start: this.settled, end: this.heard };
  }

  /** Call this before the first result of a session, whose audio starts at `offset` on the timeline. */
  begin(uid, offset) {
    [this.uid, this.offset, this.heard, this.settled] = [uid, offset, offset, offset];
    this.heardAt = Date.now();
  }

  /** `heard` is where on the timeline the result's frame ends, if that is known. */
  add({ final, interim }, heard = this.heard) {
    const { offset } = this;
    const placed = ({ text, start, end = start }) => ({ text, start: offset + start, end: offset + end });
    for (const segment of final) {
      const { channel, words } = segment;
      this.entries.push({ ...placed(segment), channel, words: words?.map?.(placed) });
      this.settled = this.entries.at(-1).end;
    }
    const reached = Math.max(heard, this.settled);
    if (reached > this.heard) [this.heard, this.heardAt] = [reached, Date.now()];
    this.interim = interim;
    if (!interim) this.settled = this.heard;
  }

  /** Keeps the words that will now never be final. `isGap` says that some speech may have been lost. */
  interrupt(mark, isGap = false) {
    if (this.entries.at(-1)?.mark === mark && !this.interim) return;
    if (this.interim || isGap) this.entries.push(this.#unfinished);
    if (mark && this.entries.length) this.entries.push({ mark });
    [this.interim, this.settled] = ["", this.heard];
  }

  clear() { [this.entries, this.interim] = [[], ""]; }
}

// There is one slot for each card that shows captions, which bounds what is kept.
const slots = new Map(JSON.parse(load("transcripts") ?? "[]").map(
  ([slot, fields]) => [slot, Object.assign(new Transcript(), fields)],
));

/** The transcript in `slot` if it is of this `source`. If not, an empty one takes its place. */
export function transcriptIn(slot, name, source = name) {
  if (slots.get(slot)?.source !== source) slots.set(slot, new Transcript(name, source));
  return slots.get(slot);
}

export const keptTranscripts = () => [...slots.values()].filter(({ segments }) => segments.length);

export function forgetTranscripts() {
  slots.clear();
  storeTranscripts();
}

/** Returns false if a reload would lose any. */
export function storeTranscripts() {
  const isEmpty = !keptTranscripts().length;
  return store("transcripts", isEmpty ? null : JSON.stringify([...slots])) || isEmpty;
}

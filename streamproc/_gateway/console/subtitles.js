// Segments as SubRip, by the rules of streamproc_speech/_subtitles. A test holds the two to the same output.

import { sum } from "./dom.js";

const [COLUMNS, SHORTEST_SECONDS, LONGEST_SECONDS] = [42, 0.8, 7];
// No cue stays up through a longer silence.
const SILENCE_SECONDS = 1.5;
// A longer word is broken, so that it fits a line even beside a channel's label.
const WIDEST_WORD = 28;
const SENTENCE_END = /[.!?…؟।。！？][^\p{L}\p{N}_]*$/u;
const CLAUSE_END = /[,;:—،、，：；][^\p{L}\p{N}_]*$/u;
// Thai, Lao, Burmese, Khmer, Chinese and Japanese, which are written without spaces.
const UNSPACED = /[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\u9fff\uf900-\ufaff\uff00-\uff9f]/;
const WIDE = new RegExp(
  "[\u1100-\u115f\u2e80-\ua4cf\uac00-\ud7a3\uf900-\ufaff\ufe10-\ufe19\ufe30-\ufe6f\uff01-\uff60" +
  "\uffe0-\uffe6\u{20000}-\u{3ffff}\\p{Emoji_Presentation}]", "gu",
);

const width = (text) => [...text].length + (text.match(WIDE)?.length ?? 0);
const joined = (units) => units.map(({ text }) => text).join("").trim();
const cheapest = (choices) => choices.reduce((best, each) => (each.cost < best.cost ? each : best));

export const labelOf = ({ channel }) => (channel == null ? "" : `[Channel ${channel}] `);

export function toSubRip(segments) {
  const cues = [...new Set(segments.map(labelOf))].flatMap((label) => (
    cuesOf(segments.filter((segment) => labelOf(segment) === label).flatMap(timedUnits), label)
  ));
  return cues.sort((a, b) => a.start - b.start).map(({ start, end, text }, index) => {
    // SubRip has no escapes, and players read angle brackets as tags.
    const safe = text.replaceAll("<", "‹").replaceAll(">", "›");
    return `${index + 1}\n${stamp(start)} --> ${stamp(end)}\n${safe}\n\n`;
  }).join("");
}

function stamp(seconds) {
  const date = new Date(Math.round(seconds * 1000));
  const hours = String(Math.floor(date / 3_600_000)).padStart(2, "0");
  return hours + date.toISOString().slice(13, 23).replace(".", ",");
}

/** The pieces between which a line may end. A word keeps its leading space and its punctuation. */
function piecesOf(text) {
  const pieces = [];
  for (const word of text.match(/\S+/g) ?? []) {
    [...word].forEach((character, at, characters) => {
      if (!at) return pieces.push(` ${character}`);
      const [before, opens] = [characters[at - 1], /[\p{Ps}\p{Pi}]/u];
      const closes = /[\p{M}\p{P}]/u.test(character) && !opens.test(character);
      const isBoundary = UNSPACED.test(before + character) && !closes && !opens.test(before);
      if (isBoundary || width(pieces.at(-1).trim()) >= WIDEST_WORD - (closes ? 0 : 3)) pieces.push("");
      pieces[pieces.length - 1] += character;
    });
  }
  return pieces;
}

/** A word's time, or without words the segment's, is shared evenly among its characters. */
function timedUnits(segment) {
  const lettersOf = (text) => text.match(/\S/gu) ?? [];
  const times = (segment.words?.length ? segment.words : [segment]).flatMap(({ text, start, end }) => (
    lettersOf(text).map((_, at, { length }) => [at, at + 1].map((n) => start + ((end - start) * n) / length))
  ));
  let stop = 0;
  return piecesOf(segment.text).map((text) => {
    const first = stop;
    stop = Math.min(times.length, first + lettersOf(text).length);
    return { text, width: width(text), start: times[Math.min(first, stop - 1)][0], end: times[stop - 1][1] };
  });
}

function cuesOf(units, label) {
  const toMilliseconds = (seconds) => Number(seconds.toFixed(3));
  let end = 0;
  // The command line leaves room for WebVTT's label, which is a column wider.
  return plan(units, label ? label.length + 1 : 0).map((cue) => {
    const start = toMilliseconds(Math.max(cue[0].start, end));
    // Staying a millisecond inside the limits keeps them true when a reader subtracts the rounded times.
    const wanted = Math.max(cue.at(-1).end, start + SHORTEST_SECONDS + 0.001);
    end = toMilliseconds(Math.min(wanted, start + LONGEST_SECONDS - 0.001));
    return { start, end, text: label + inLines(cue, label.length) };
  });
}

/** Groups the units into cues, for the least cost over all. */
function plan(units, indent) {
  const pauses = units.map(({ end }, at) => (units[at + 1]?.start ?? Infinity) - end);
  // How good a place for a break follows each unit, from 0 to 1.
  const breaks = units.map(({ text }, at) => (
    SENTENCE_END.test(text) ? 1 : Math.min(1, 0.6 * CLAUSE_END.test(text) + 1.5 * Math.max(0, pauses[at]))
  ));
  const best = [{ cost: 0 }];
  for (let stop = 1; stop <= units.length; stop++) {
    const choices = [];
    for (let first = stop - 1, passed = 0; first >= 0; first--) {
      const cue = units.slice(first, stop);
      if (cue.length > 1) {
        const isTooLong = cue.at(-1).end - cue[0].start > LONGEST_SECONDS;
        if (isTooLong || pauses[first] >= SILENCE_SECONDS || !fitsTwoLines(cue, indent)) break;
        passed += breaks[first] >= 1;
      }
      // A cue costs 1, and more if it ends in mid-phrase, runs past the end of a sentence, is very short,
      // or has to delay the next one in order to be read.
      const delays = units[stop]?.start - cue[0].start < SHORTEST_SECONDS;
      const cost = 1 + 3 * (1 - breaks[stop - 1]) + 1.2 * passed + 6 / sum(cue.map((unit) => unit.width));
      choices.unshift({ cost: best[first].cost + (cost + 10 * delays), first, cue });
    }
    best.push(cheapest(choices));
  }
  const cues = [];
  for (let stop = units.length; stop > 0; stop = best[stop].first) cues.push(best[stop].cue);
  return cues.reverse();
}

/** It counts each line's leading space, to be safe. */
function fitsTwoLines(units, indent) {
  let [total, upper] = [indent, indent];
  for (const unit of units) if ((total += unit.width) <= COLUMNS) upper = total;
  return total - upper <= COLUMNS;
}

/** One line, or two of like length that part at punctuation if they can. */
function inLines(units, indent) {
  if (units.length < 2 || indent + width(joined(units)) <= COLUMNS) return joined(units);
  return cheapest(units.slice(1).map((_, at) => {
    const lines = [joined(units.slice(0, at + 1)), joined(units.slice(at + 1))];
    const [upper, lower] = [indent + width(lines[0]), width(lines[1])];
    const grammar = SENTENCE_END.test(lines[0]) ? 24 : 16 * CLAUSE_END.test(lines[0]);
    return { cost: 1000 * Math.max(COLUMNS, upper, lower) + Math.abs(upper - lower) - grammar, lines };
  })).lines.join("\n");
}

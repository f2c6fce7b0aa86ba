// A transcript: shown as captions, and copied or saved as text or subtitles.

import { button, copyButton, download, element, following, setText } from "./dom.js";

// The page shows only this many of the latest captions. What is copied or saved has them all.
const MAX_SHOWN = 500;

export class Captions {
  #node; #tools; #segments = [];
  #finals = Object.assign(element("div", "finals"), { role: "log" });
  #interim = Object.assign(element("p", "interim"), { dir: "auto" });
  // A session's times start at zero, so each is placed after the one before.
  #offset = 0;

  static suits(result) {
    const isSegment = (segment) => typeof segment?.text === "string" && Number.isFinite(segment.start);
    const { final, interim } = Object(result);
    return typeof interim === "string" && Array.isArray(final) && final.every(isSegment);
  }

  /** `name` is for the saved files. */
  constructor(node, tools, name) {
    [this.#node, this.#tools] = [node, tools];
    const text = () => this.#segments.map((segment) => `${segment.text}\n`).join("");
    node.append(this.#finals, this.#interim);
    tools.append(
      copyButton("Copy", text),
      button("Save text", () => download(`${name}.txt`, text())),
      button("Save subtitles", () => download(`${name}.srt`, subtitles(this.#segments))),
      button("Clear", () => this.#clear()),
    );
    tools.hidden = true;
  }

  add({ final, interim }) {
    following(this.#node, () => {
      for (const { text, start, end = start } of final) {
        const segment = { text, start: this.#offset + start, end: this.#offset + end };
        const words = Object.assign(element("span", "", text), { dir: "auto" });
        this.#segments.push(segment);
        this.#finals.append(element("p", "", element("time", "", clock(segment.start)), words));
      }
      while (this.#finals.childElementCount > MAX_SHOWN) this.#finals.firstChild.remove();
      setText(this.#interim, interim);
    });
    this.#tools.hidden = !this.#segments.length;
  }

  /** Call this when the captions that follow are from another session. */
  restart(text) {
    this.#offset = this.#segments.at(-1)?.end ?? 0;
    this.mark(text);
  }

  mark(text) {
    setText(this.#interim, "");
    if (!this.#segments.length || this.#finals.lastChild.textContent === text) return;
    following(this.#node, () => this.#finals.append(element("p", "mark", text)));
  }

  #clear() {
    [this.#segments, this.#tools.hidden] = [[], true];
    this.#finals.replaceChildren();
    this.#node.focus();
  }
}

export function clock(seconds) {
  return `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;
}

/** The captions as SubRip. Blank lines are removed, since one would end a cue. */
function subtitles(segments) {
  function stamp(seconds) {
    const date = new Date(Math.round(seconds * 1000));
    const hours = String(Math.floor(date / 3_600_000)).padStart(2, "0");
    return hours + date.toISOString().slice(13, 23).replace(".", ",");
  }
  const cue = ({ text, start, end }, index) => (
    `${index + 1}\n${stamp(start)} --> ${stamp(end)}\n${text.replace(/\s+/g, " ").trim()}\n\n`
  );
  return segments.map(cue).join("");
}

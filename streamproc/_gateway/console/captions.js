// Shows a transcript as captions, with buttons to copy it and to save it as text or subtitles.

import { button, copyButton, download, element, setText } from "./dom.js";
import { labelOf, toSubRip } from "./subtitles.js";

// The page shows only this many of the latest captions. What is copied or saved has them all.
const MAX_SHOWN = 500;

export class Captions {
  #transcript; #tools; #shown = 0;
  #finals = Object.assign(element("div", "finals"), { role: "log" });
  #interim = Object.assign(element("p", "interim"), { dir: "auto" });

  constructor(node, tools, transcript) {
    [this.#transcript, this.#tools] = [transcript, tools];
    node.append(element("div", "", this.#finals, this.#interim));
    tools.append(...saveButtons(transcript), button("Clear", () => {
      transcript.clear();
      this.#finals.replaceChildren();
      this.#shown = 0;
      this.render();
      node.focus();
    }));
    this.render();
  }

  /** Call this after a change of the transcript. */
  render() {
    const { entries, interim } = this.#transcript;
    this.#finals.append(...entries.slice(this.#shown).slice(-MAX_SHOWN).map(line));
    this.#shown = entries.length;
    while (this.#finals.childElementCount > MAX_SHOWN) this.#finals.firstChild.remove();
    setText(this.#interim, interim);
    this.#tools.hidden = !entries.length;
  }
}

function line(entry) {
  if (entry.mark) return element("p", "mark", entry.mark);
  const words = Object.assign(element("span", "", labelOf(entry) + entry.text), { dir: "auto" });
  return element("p", "", element("time", "", clock(entry.start)), words);
}

export function saveButtons(transcript) {
  const text = () => transcript.segments.map((segment) => `${labelOf(segment)}${segment.text}\n`).join("");
  return [
    copyButton("Copy", text),
    button("Save text", () => download(transcript.name, "txt", text())),
    button("Save subtitles", () => download(transcript.name, "srt", toSubRip(transcript.segments))),
  ];
}

export function clock(seconds) {
  return `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;
}

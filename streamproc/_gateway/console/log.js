// A scrolling list of frames, partials, results and errors.

import { element } from "./dom.js";
import { asText } from "./values.js";

const MAX_LINES = 200;

export class Log {
  #node = element("div"); #waiting = []; #request = 0;
  // For the frame that is being answered: its label, its latest partial, and the lines of its partials.
  #attempt = null;

  constructor(node) { node.append(this.#node); }

  /** `of` names the frame that this is the outcome of. */
  value(name, value, { className = "", of } = {}) {
    if (of === this.#attempt?.of) this.#attempt = null;
    return this.#add(name, asText(value), className);
  }

  error({ code, message }, of) {
    if (of === this.#attempt?.of) this.#attempt = null;
    this.#add(code ?? "error", message, "bad");
  }

  mark(text) {
    this.#attempt = null;
    this.#add("", text, "mark");
  }

  /** If a frame is run again after a crash, the partials of its earlier attempt are withdrawn. */
  partial(of, { index, attempt, data }) {
    const before = this.#attempt?.of === of ? this.#attempt : null;
    const startsOver = before && (attempt !== before.attempt || index <= before.index);
    if (startsOver) {
      this.#waiting = this.#waiting.filter((line) => !before.lines.includes(line));
      for (const line of before.lines) line.remove();
    }
    const lines = before && !startsOver ? before.lines.slice(-MAX_LINES) : [];
    this.#attempt = { of, index, attempt, lines: [...lines, this.#add("partial", asText(data), "muted")] };
  }

  // Lines go in once for each painted frame, since a stream may bring thousands a second.
  #add(name, text, className) {
    const line = element("p", className, element("span", "muted", name), element("span", "", text));
    if (this.#waiting.push(line) > MAX_LINES) this.#waiting.shift();
    this.#request ||= requestAnimationFrame(() => {
      this.#request = 0;
      this.#node.append(...this.#waiting.splice(0));
      while (this.#node.childElementCount > MAX_LINES) this.#node.firstChild.remove();
    });
    return line;
  }
}

// Where a frame's time goes: a bar with a part for each stage, and the figures below it.

import { duration, element, setText, sum } from "./dom.js";

const STAGES = {
  queue: "Waiting for its turn",
  decode: "In the handler's decode",
  process: "In the handler's process, outside batched calls",
  batch_wait: "Waiting for a batched call to start",
  model: "In batched calls",
  snapshot: "Saving the stream's state",
};

export class Timing {
  #stages = Object.entries(STAGES).map(([name, title]) => {
    const [part, figure] = [element("span", `of-${name}`), element("strong")];
    const item = Object.assign(element("li", `of-${name}`, `${name} `, figure), { title });
    return { name, part, figure, item };
  });

  constructor() {
    const bar = element("div", "parts", ...this.#stages.map(({ part }) => part));
    const legend = element("ul", "", ...this.#stages.map(({ item }) => item));
    this.node = element("figure", "timing", element("figcaption", "muted", "Time per frame"), bar, legend);
    this.update(null);
  }

  /** Takes the `timing` of a stream or a handler. */
  update(timing) {
    this.node.hidden = !timing;
    if (!timing) return;
    const total = sum(this.#stages.map(({ name }) => timing[name])) || 1;
    for (const { name, part, figure } of this.#stages) {
      part.style.width = `${(100 * timing[name]) / total}%`;
      setText(figure, duration(timing[name]));
    }
  }
}

// A figure with its recent history, as a small chart that starts at zero.

import { element, figure, setText } from "./dom.js";

// A chart with few samples is stretched, so that its first seconds can be read.
const [FEWEST_POINTS, POINTS] = [20, 60];
const [WIDTH, HEIGHT] = [100, 20];

function shape(tag, attributes) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

export class Chart {
  #values = [];
  #number = element("strong", "", figure(null));
  #area = shape("path", { class: "area" });
  #line = shape("path", { class: "line" });
  #svg = shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img" });

  constructor({ name, title, unit, meaning }) {
    this.#svg.append(this.#area, this.#line);
    const value = element("p", "", this.#number, " ", element("span", "muted", unit));
    this.node = element("figure", `chart ${name}`, element("figcaption", "muted", title), value, this.#svg);
    this.node.title = meaning;
  }

  /** A null value leaves a gap, as for a mean over no frames. */
  push(value) {
    const values = (this.#values = [...this.#values, value].slice(-POINTS));
    const peak = Math.max(...values);
    const top = 1.25 * peak || 1;
    const step = WIDTH / (Math.max(values.length, FEWEST_POINTS) - 1);
    const runs = [[]];
    values.forEach((each, index) => {
      if (each === null) runs.push([]);
      else runs.at(-1).push([WIDTH - step * (values.length - 1 - index), HEIGHT * (1 - each / top)]);
    });
    const drawn = runs.filter((run) => run.length);
    const line = (run) => `M${run.join("L")}h0`;
    this.#line.setAttribute("d", drawn.map(line).join(""));
    this.#area.setAttribute("d", drawn.map((run) => `${line(run)}V${HEIGHT}H${run[0][0]}Z`).join(""));
    this.#svg.setAttribute("aria-label", `Peak of the last minute: ${figure(peak)}`);
    setText(this.#number, figure(value));
  }
}

// The bar under a picture: its lines and zones with their counts, and the tools to draw more.

import { button, copyButton, element, keepViews, setText } from "./dom.js";
import { countsText, drawPlace, fromOptions, onScreen, toOptions, toToml } from "./places.js";

// The tracking handler's limits.
const [MAX_PLACES, MAX_CORNERS, MAX_NAME] = [32, 100, 100];
// In CSS pixels: a click this close to a point is on it.
const NEAR = 8;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const HINTS = {
  lines: "Click both ends, or use the arrow keys and Space. The arrow points in. Escape cancels.",
  zones: "Click each corner, or use the arrow keys and Space. Enter finishes, and Escape cancels.",
  draft: "To have it counted, put it in the site file and send SIGHUP to streamproc track.",
};

export class Editor {
  #stage; #settings; #tools; #counts = {}; #views = new Map();
  // The lines and zones that the stream came with, and those drawn here.
  #given = []; #drawn = []; #givenAs = null;
  // The shape being drawn, and the position of its next point. Both are in fractions of the picture.
  #sketch = null; #cursor = [0.5, 0.5];
  #list = element("ul", "counts");
  #hint = Object.assign(element("p", "hint"), { role: "status" });
  #toml = Object.assign(element("pre", "toml"), { tabIndex: 0, ariaLabel: "For the site file" });

  /** `onChange(options)` sends the drawn shapes to the stream. Without it, they remain drafts.
   * `inFractions` is for pictures that are not at their source's size.
   * @param {{camera: string, inFractions?: boolean, onChange?: Function}} settings
   */
  constructor(node, stage, settings) {
    [this.#stage, this.#settings] = [stage, settings];
    this.#tools = {
      lines: button("Draw line", () => this.#start("lines")),
      zones: button("Draw zone", () => this.#start("zones")),
      copy: copyButton("Copy as TOML", () => toToml(settings.camera, this.#all)),
    };
    const tools = element("div", "controls", ...Object.values(this.#tools));
    node.append(element("div", "bar", this.#list, tools), this.#hint, this.#toml);
    stage.drawPlaces = (pen, fit) => this.#draw(pen, fit);
    Object.assign(stage.canvas, {
      onpointermove: (event) => this.#sketch && this.#point(event),
      onpointerdown: (event) => this.#sketch && this.#click(event),
      onpointerup: (event) => this.#sketch?.kind === "lines" && this.#click(event), // the end of a drag
      onkeydown: (event) => this.#sketch && this.#press(event),
    });
    this.#render();
  }

  /** Takes a result's counts, and the options that hold the stream's own lines and zones. */
  update(counts, options = null) {
    if (options !== this.#givenAs) [this.#givenAs, this.#given] = [options, fromOptions(options ?? {})];
    this.#counts = counts ?? {};
    this.#render();
  }

  get #all() {
    const isCounted = ({ name }) => Object.hasOwn(this.#counts, name);
    const isReplaced = ({ name }) => this.#drawn.some((place) => place.name === name);
    return [...this.#given.filter((place) => isCounted(place) && !isReplaced(place)), ...this.#drawn];
  }

  #countsOf(place) {
    const isLive = this.#settings.onChange || !this.#drawn.includes(place);
    return isLive && Object.hasOwn(this.#counts, place.name) ? countsText(this.#counts[place.name]) : "";
  }

  #start(kind) {
    if (!this.#stage.size) return setText(this.#hint, "There is no picture to draw on yet.");
    if (this.#all.length >= MAX_PLACES) return setText(this.#hint, `The limit is ${MAX_PLACES}.`);
    this.#setSketch({ kind, points: [] }, HINTS[kind]);
    this.#stage.canvas.focus();
  }

  #setSketch(sketch, hint) {
    const { canvas } = this.#stage;
    if (!sketch) this.#tools[this.#sketch.kind].focus({ preventScroll: true });
    this.#sketch = sketch;
    // With the role "application", a screen reader passes the arrow keys on to the editor.
    Object.assign(canvas, { tabIndex: sketch ? 0 : -1, role: sketch ? "application" : "img" });
    canvas.classList.toggle("drawing", Boolean(sketch));
    setText(this.#hint, hint);
    this.#stage.repaint();
  }

  #point(event) {
    const { offset, shown } = this.#stage.fit;
    this.#moveTo([event.offsetX, event.offsetY].map((value, axis) => (value - offset[axis]) / shown[axis]));
  }

  #click(event) {
    this.#point(event);
    if (event.button === 0) this.#addPoint();
  }

  #moveTo(point) {
    this.#cursor = point.map((value) => Math.min(Math.max(value, 0), 1));
    this.#stage.repaint();
  }

  #press(event) {
    const { key, shiftKey } = event;
    const [arrow, step] = [ARROWS[key], shiftKey ? 0.002 : 0.02];
    if (arrow) this.#moveTo(this.#cursor.map((value, axis) => value + step * arrow[axis]));
    else if (key === "Enter" && this.#sketch.points.length >= 3) this.#finish();
    else if (key === " " || key === "Enter") this.#addPoint();
    else if (key === "Backspace") this.#sketch.points.pop();
    else if (key === "Escape") this.#setSketch(null, "");
    else return;
    event.preventDefault();
    this.#stage.repaint();
  }

  #addPoint() {
    const { kind, points } = this.#sketch;
    const [[x, y], ...earlier] = onScreen([this.#cursor, ...points], this.#stage.fit);
    const isRepeat = earlier.some((point) => Math.hypot(point[0] - x, point[1] - y) < NEAR);
    if (!isRepeat) points.push(this.#cursor);
    // A corner that is clicked again closes a zone.
    const enough = kind === "lines" ? 2 : isRepeat ? 3 : MAX_CORNERS;
    if (points.length >= enough) this.#finish();
  }

  #finish() {
    const [{ kind }, { size }] = [this.#sketch, this.#stage];
    // If the boxes are in fractions of the picture, there are no pixels to round the points to.
    const inFractions = this.#settings.inFractions || Math.max(...size) <= 2;
    const round = (value, axis) => (inFractions ? Number(value.toFixed(3)) : Math.round(value * size[axis]));
    const points = this.#sketch.points.map((point) => point.map(round));
    const [[x0, y0], [x1, y1]] = points;
    const isFlat = points.every(([x, y]) => Math.abs((x - x0) * (y1 - y0) - (y - y0) * (x1 - x0)) < 1e-9);
    if (kind === "zones" && isFlat) return setText(this.#hint, "A zone needs a corner that is out of line.");
    let number = 1;
    while (this.#isTaken(`${kind.slice(0, -1)}${number}`)) number += 1;
    this.#setSketch(null, this.#settings.onChange ? "" : HINTS.draft);
    this.#change([...this.#drawn, { kind, name: `${kind.slice(0, -1)}${number}`, points }]);
  }

  #isTaken(name) { return this.#all.some((place) => place.name === name); }

  #change(drawn) {
    this.#drawn = drawn;
    this.#settings.onChange?.(toOptions(drawn));
    this.#render();
    this.#stage.repaint();
  }

  #render() {
    const places = this.#all;
    // For a shape that was added before this page connected, only the name and the counts are known.
    const unplaced = Object.keys(this.#counts).filter((name) => !places.some((place) => place.name === name));
    const make = (key) => (this.#drawn.includes(key) ? this.#editableItem(key) : fixedItem(key.name ?? key));
    keepViews(this.#list, this.#views, [...places, ...unplaced], make);
    for (const name of unplaced) setText(this.#views.get(name).counts, countsText(this.#counts[name]));
    for (const place of places) setText(this.#views.get(place).counts, this.#countsOf(place));
    this.#tools.copy.hidden = !places.length;
    setText(this.#toml, this.#drawn.length ? toToml(this.#settings.camera, places) : "");
  }

  #editableItem(place) {
    const counts = element("span", "tally");
    const name = element("input");
    Object.assign(name, { value: place.name, maxLength: MAX_NAME, size: 8, ariaLabel: "Name" });
    name.onchange = () => {
      // A draft may have the name of one of the stream's shapes, and then replaces it.
      const wanted = name.value.trim();
      if (wanted && !this.#drawn.some((other) => other.name === wanted)) place.name = wanted;
      name.value = place.name;
      this.#change(this.#drawn);
    };
    const reverse = button("Reverse", () => {
      place.points.reverse();
      this.#change(this.#drawn);
    }, "quiet");
    reverse.hidden = place.kind !== "lines";
    const remove = button("Remove", () => {
      this.#tools[place.kind].focus();
      this.#change(this.#drawn.filter((other) => other !== place));
    }, "quiet");
    return { counts, node: element("li", "", name, counts, reverse, remove) };
  }

  #draw(pen, fit) {
    for (const place of this.#all) {
      const counts = this.#countsOf(place);
      const label = `${place.name.slice(0, 24)}  ${counts}`.trim();
      drawPlace(pen, { ...place, points: onScreen(place.points, fit), label, draft: !counts }, fit.shown);
    }
    if (!this.#sketch) return;
    const points = onScreen([...this.#sketch.points, this.#cursor], fit);
    drawPlace(pen, { kind: this.#sketch.kind, points, draft: true }, fit.shown);
  }
}

function fixedItem(name) {
  const counts = element("span", "tally");
  return { counts, node: element("li", "", element("bdi", "", name), counts) };
}

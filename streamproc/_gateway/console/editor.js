// The bar under a picture: its lines and zones with their counts, and the tools to draw more.

import { button, copyButton, element, keepViews, on, setText } from "./dom.js";
import { countsText, drawPlace, fromResult, inFractions, onScreen, toOptions, toToml } from "./places.js";
import { Sketch } from "./sketch.js";

// The tracking handler's limits.
const [MAX_PLACES, MAX_NAME] = [32, 100];
const DRAFT_HINT = "To have it counted, add this to the site file's end and send SIGHUP to streamproc track.";

export class Editor {
  #stage; #settings; #sketch; #tools; #counts = {}; #views = new Map();
  // The lines and zones that the stream counts at, and a Set of those that were drawn here.
  #given = []; #drawn; #hasResult = false;
  #list = element("ul", "counts");
  #hint = Object.assign(element("p", "hint"), { role: "status" });
  #toml = Object.assign(element("pre", "toml"), { tabIndex: 0, ariaLabel: "For the site file" });

  /** `onChange(options)` sends the drawn shapes to the stream. Without it, they remain drafts.
   * They are kept in `drawn`, which may outlive the editor.
   * @param {{camera: string, drawn?: Set, onChange?: Function}} settings
   */
  constructor(node, stage, settings) {
    [this.#stage, this.#settings, this.#drawn] = [stage, settings, settings.drawn ?? new Set()];
    this.#sketch = new Sketch(stage, {
      hint: (text) => setText(this.#hint, text),
      ended: (kind, points) => this.#add(kind, points),
    });
    this.#tools = {
      copy: copyButton("Copy as TOML", () => this.#tomlText),
      lines: button("Draw line", () => this.#start("lines")),
      zones: button("Draw zone", () => this.#start("zones")),
    };
    const tools = element("div", "controls", ...Object.values(this.#tools));
    node.append(element("div", "bar", this.#list, this.#sketch.node, tools), this.#hint, this.#toml);
    stage.drawPlaces = (pen, fit) => this.#draw(pen, fit);
    this.#render();
  }

  /** Takes the `counts` and `places` of a result. */
  update({ counts, places }) {
    this.#counts = counts ?? {};
    if (!this.#settings.onChange) this.#adopt(fromResult(places));
    this.#render();
  }

  /** A draft is done with once the stream gains its points, or gains other points under its name. */
  #adopt(given) {
    const hasPoints = (a, b) => String(a.points) === String(b.points);
    const known = (place) => this.#given.find((old) => old.name === place.name && hasPoints(old, place));
    for (const place of given.filter((each) => !known(each))) {
      // The first result only says what was there already, which a kept draft may be meant to replace.
      const isDone = (draft) => hasPoints(draft, place) || (this.#hasResult && draft.name === place.name);
      for (const draft of [...this.#drawn].filter(isDone)) this.#drawn.delete(draft);
    }
    [this.#given, this.#hasResult] = [given.map((place) => known(place) ?? place), true];
  }

  get #all() {
    const drawn = [...this.#drawn];
    return [...this.#given.filter((place) => !drawn.some(({ name }) => name === place.name)), ...drawn];
  }

  get #tomlText() {
    const { hasPicture, size } = this.#stage;
    const scaled = (place) => (hasPicture ? { ...place, points: inFractions(place.points, size) } : place);
    return toToml(this.#settings.camera, this.#all.map(scaled));
  }

  #countsOf(place) {
    const isLive = this.#settings.onChange || !this.#drawn.has(place);
    return isLive && Object.hasOwn(this.#counts, place.name) ? countsText(this.#counts[place.name]) : "";
  }

  #start(kind) {
    if (!this.#stage.size) setText(this.#hint, "There is no picture to draw on yet.");
    else if (this.#all.length >= MAX_PLACES) setText(this.#hint, `The limit is ${MAX_PLACES}.`);
    else this.#sketch.start(kind);
  }

  #add(kind, fractions) {
    const { hasPicture, size } = this.#stage;
    setText(this.#hint, fractions && !this.#settings.onChange ? DRAFT_HINT : "");
    this.#tools[kind].focus({ preventScroll: true });
    if (!fractions || !size) return;
    // Without a picture, the handler needs the points in the unit of the boxes.
    const [unit, digits] = hasPicture ? [[1, 1], 4] : [size, Math.max(...size) > 2 ? 1 : 4];
    const round = (value, axis) => Number((value * unit[axis]).toFixed(digits));
    const points = fractions.map((point) => point.map(round));
    let number = 1;
    while (this.#all.some(({ name }) => name === `${kind.slice(0, -1)}${number}`)) number += 1;
    this.#drawn.add({ kind, name: `${kind.slice(0, -1)}${number}`, points });
    this.#changed();
  }

  #changed() {
    this.#settings.onChange?.(toOptions([...this.#drawn]));
    this.#render();
  }

  #render() {
    const places = this.#all;
    // A later stage of a chain may pass on the counts without the places.
    const unplaced = Object.keys(this.#counts).filter((name) => !places.some((place) => place.name === name));
    const make = (key) => (this.#drawn.has(key) ? this.#editableItem(key) : fixedItem(key.name ?? key));
    keepViews(this.#list, this.#views, [...places, ...unplaced], make);
    for (const name of unplaced) setText(this.#views.get(name).counts, countsText(this.#counts[name]));
    for (const place of places) setText(this.#views.get(place).counts, this.#countsOf(place));
    this.#tools.copy.hidden = !places.length;
    setText(this.#toml, this.#drawn.size ? this.#tomlText.trim() : "");
    if (!this.#drawn.size && this.#hint.textContent === DRAFT_HINT) setText(this.#hint, "");
    this.#stage.repaint();
  }

  #editableItem(place) {
    const counts = element("span", "tally");
    const name = element("input");
    Object.assign(name, { value: place.name, maxLength: MAX_NAME, size: 8, ariaLabel: "Name" });
    on(name, "change", () => {
      // A draft may have the name of one of the stream's shapes, and then replaces it.
      const wanted = name.value.trim();
      if (wanted && ![...this.#drawn].some((other) => other.name === wanted)) place.name = wanted;
      name.value = place.name;
      this.#changed();
    });
    on(name, "keydown", (event) => {
      if (event.key !== "Escape") return;
      event.preventDefault();
      name.value = place.name;
    });
    const reverse = button("Reverse", () => {
      place.points.reverse();
      this.#changed();
    }, "quiet");
    reverse.hidden = place.kind !== "lines";
    const remove = button("Remove", () => {
      this.#tools[place.kind].focus();
      this.#drawn.delete(place);
      this.#changed();
    }, "quiet");
    return { counts, node: element("li", "", name, counts, reverse, remove) };
  }

  #draw(pen, fit) {
    for (const place of this.#all) {
      const counts = this.#countsOf(place);
      const label = `${place.name.slice(0, 24)}  ${counts}`.trim();
      drawPlace(pen, { ...place, points: onScreen(place.points, fit), label, draft: !counts }, fit.shown);
    }
    this.#sketch.draw(pen, fit);
  }
}

function fixedItem(name) {
  const counts = element("span", "tally");
  return { counts, node: element("li", "", element("bdi", "", name), counts) };
}

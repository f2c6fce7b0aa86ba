// Draws one line or zone on a stage: by mouse, by touch or by keyboard.

import { button, element, on } from "./dom.js";
import { drawPlace, onScreen } from "./places.js";

// The tracking handler's limit.
const MAX_CORNERS = 100;
// In CSS pixels: a click or a tap this close to a point is on it.
const [NEAR, NEAR_A_FINGER] = [8, 20];
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const HINTS = {
  lines: "Click both ends, or use the arrow keys and Space. The arrow points in. Escape cancels.",
  zones: "Click each corner, or use the arrow keys and Space. Enter finishes, and Escape cancels.",
};

export class Sketch {
  #stage; #listener; #kind = null;
  // The points so far, and the position of the next. Both are in fractions of the picture.
  #points = []; #cursor = [0.5, 0.5];
  #finishButton = button("Finish", () => this.#finish(), "primary");

  /** `listener` is told `hint(text)`, and `ended(kind, points)`, whose points are null after a cancel. */
  constructor(stage, listener) {
    [this.#stage, this.#listener] = [stage, listener];
    const others = [button("Undo", () => this.#undo()), button("Cancel", () => this.#end(null))];
    this.node = Object.assign(element("div", "controls", this.#finishButton, ...others), { hidden: true });
    const whileDrawing = (use) => (event) => this.#kind && use(event);
    on(stage.canvas, "pointermove", whileDrawing((event) => this.#point(event)));
    on(stage.canvas, "pointerdown", whileDrawing((event) => this.#click(event)));
    on(stage.canvas, "pointerup", (event) => this.#kind === "lines" && this.#click(event)); // ends a drag
    on(stage.canvas, "keydown", whileDrawing((event) => this.#press(event)));
    on(this.node, "keydown", (event) => event.key === "Escape" && this.#press(event));
  }

  start(kind) {
    this.#setKind(kind);
    this.#listener.hint(HINTS[kind]);
    this.#stage.canvas.focus();
  }

  draw(pen, fit) {
    if (!this.#kind) return;
    const points = onScreen([...this.#points, this.#cursor], fit);
    drawPlace(pen, { kind: this.#kind, points, draft: true }, fit.shown);
  }

  #setKind(kind) {
    const { canvas } = this.#stage;
    [this.#kind, this.#points] = [kind, []];
    [this.node.hidden, this.#finishButton.hidden] = [!kind, kind !== "zones"];
    // With the role "application", a screen reader passes the arrow keys on to the page.
    Object.assign(canvas, { tabIndex: kind ? 0 : -1, role: kind ? "application" : "img" });
    canvas.classList.toggle("drawing", Boolean(kind));
    this.#stage.repaint();
  }

  #point(event) {
    const { offset, shown } = this.#stage.fit;
    this.#moveTo([event.offsetX, event.offsetY].map((value, axis) => (value - offset[axis]) / shown[axis]));
  }

  #click(event) {
    this.#point(event);
    if (event.button === 0) this.#addPoint(event.pointerType === "touch" ? NEAR_A_FINGER : NEAR);
  }

  #moveTo(point) {
    this.#cursor = point.map((value) => Math.min(Math.max(value, 0), 1));
    this.#stage.repaint();
  }

  #press(event) {
    const { key, shiftKey } = event;
    const [arrow, step] = [ARROWS[key], shiftKey ? 0.002 : 0.02];
    if (arrow) this.#moveTo(this.#cursor.map((value, axis) => value + step * arrow[axis]));
    else if (key === "Enter" && this.#points.length >= 3) this.#finish();
    // Two steps of an arrow key may be closer together than a click can aim.
    else if (key === " " || key === "Enter") this.#addPoint(1);
    else if (key === "Backspace") this.#undo();
    else if (key === "Escape") this.#end(null);
    else return;
    event.preventDefault();
  }

  #addPoint(near) {
    const [[x, y], ...earlier] = onScreen([this.#cursor, ...this.#points], this.#stage.fit);
    const isRepeat = earlier.some((point) => Math.hypot(point[0] - x, point[1] - y) < near);
    if (!isRepeat) this.#points.push(this.#cursor);
    // A corner that is clicked again closes a zone.
    const enough = this.#kind === "lines" ? 2 : isRepeat ? 3 : MAX_CORNERS;
    if (this.#points.length >= enough) this.#finish();
    this.#stage.repaint();
  }

  #undo() {
    this.#points.pop();
    this.#moveTo(this.#points.at(-1) ?? this.#cursor);
  }

  #finish() {
    const [[x0, y0] = [], [x1, y1] = []] = this.#points;
    const isOutOfLine = ([x, y]) => Math.abs((x - x0) * (y1 - y0) - (y - y0) * (x1 - x0)) > 1e-6;
    if (this.#kind === "lines" || this.#points.some(isOutOfLine)) this.#end(this.#points);
    else this.#listener.hint("A zone needs three corners that are not in line.");
  }

  #end(points) {
    const kind = this.#kind;
    this.#setKind(null);
    this.#listener.ended(kind, points);
  }
}

// A canvas with a picture, and over it tracks, lines and zones.

import { Overlay } from "./overlay.js";

export class Stage {
  /** Draws lines and zones, given a pen and the `fit`. The editor sets it. */
  drawPlaces = () => {};
  /** The picture's size in the boxes' coordinates; null before the first picture. */
  size = null;
  /** False for a stream of boxes alone, whose `size` is only as far as they have reached. */
  hasPicture = false;
  #overlay = new Overlay(); #picture = null; #time = 0; #request = 0;

  static suits(result) {
    return Array.isArray(result?.tracks) && result.tracks.every((track) => track?.box?.length === 4);
  }

  constructor(canvas, signal) {
    this.canvas = canvas;
    const resizes = new ResizeObserver(() => this.repaint());
    resizes.observe(canvas);
    signal.addEventListener("abort", () => {
      resizes.disconnect();
      this.clear();
    });
  }

  /** How the picture sits in the canvas, in CSS pixels: as with `object-fit: contain`. */
  get fit() {
    const [room, size] = [[this.canvas.clientWidth, this.canvas.clientHeight], this.size ?? [16, 9]];
    const scale = Math.min(room[0] / size[0], room[1] / size[1]);
    const shown = size.map((side) => side * scale);
    return { scale, shown, offset: room.map((side, axis) => (side - shown[axis]) / 2) };
  }

  clear() {
    this.#picture?.close();
    [this.#picture, this.size, this.hasPicture] = [null, null, false];
    this.#overlay.clear();
    this.#describe([]);
    this.repaint();
  }

  /** Shows a result on its own picture, which the stage will close. Without a picture, it fits the boxes. */
  show(picture, result, time) {
    const tracks = Stage.suits(result) ? result.tracks : [];
    const reach = (axis) => Math.max(this.size?.[axis] ?? 1, ...tracks.map(({ box }) => box[axis + 2]));
    this.#picture?.close();
    [this.#picture, this.size, this.#time] = [picture, picture?.size ?? [reach(0), reach(1)], time];
    this.hasPicture = Boolean(picture);
    this.#overlay.update(tracks, time);
    this.#describe(tracks);
    this.repaint();
  }

  /** For a video that plays behind the canvas: takes the result for a picture that has gone by. */
  catchUp({ tracks }, time, size) {
    [this.size, this.hasPicture] = [size, true];
    this.#overlay.update(tracks, time, this.#time);
    this.#describe(tracks);
  }

  /** Call this when the video behind the canvas has reached `time`. */
  advance(time) {
    this.#time = time;
    this.#paint();
  }

  repaint() { this.#request ||= requestAnimationFrame(() => this.#paint()); }

  #describe(tracks) {
    const label = tracks.map(({ id, label }) => `${label} #${id}`).join(", ") || "No tracks";
    if (label !== this.canvas.ariaLabel) this.canvas.ariaLabel = label;
  }

  #paint() {
    cancelAnimationFrame(this.#request);
    this.#request = 0;
    const [{ canvas, fit }, ratio] = [this, devicePixelRatio];
    const pixels = [canvas.clientWidth, canvas.clientHeight].map((side) => Math.round(side * ratio));
    if (canvas.width !== pixels[0] || canvas.height !== pixels[1]) [canvas.width, canvas.height] = pixels;
    const pen = canvas.getContext("2d");
    pen.reset();
    if (!this.size) return;
    pen.scale(ratio, ratio);
    pen.translate(...fit.offset);
    pen.save();
    pen.scale(fit.scale, fit.scale);
    this.#picture?.draw(pen);
    pen.restore();
    Object.assign(pen, { lineCap: "round", lineJoin: "round", textBaseline: "middle" });
    pen.font = `600 ${canvas.clientWidth < 500 ? 11 : 13}px ${getComputedStyle(canvas).fontFamily}`;
    this.drawPlaces(pen, fit);
    this.#overlay.draw(pen, fit, this.#time);
  }
}

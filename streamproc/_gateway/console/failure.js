// A watched stream's last error, and the last frame that failed while it was being watched.

import { age, setText } from "./dom.js";
import { asText } from "./values.js";

const [THUMBNAIL_WIDTH, MAX_FRAME_CHARACTERS] = [480, 600];
// While failed frames come with pictures at least this often, each waits for its own, to avoid flicker.
const PICTURE_WAIT_MS = 1000;

export class Failure {
  #card; #pictureAt = -Infinity;

  constructor(card) { this.#card = card; }

  /** Takes the stream's row of /v1/streams. */
  describe({ last_error: error, last_error_seconds: seconds, last_error_seq: seq, failing }) {
    const line = this.#card.find(".last-error");
    const when = [seconds != null && `${age(seconds)} ago`, seq != null && `frame ${seq}`].filter(Boolean);
    setText(line.firstChild, error ? `${["Last error", ...when].join(" · ")} ` : "");
    setText(line.lastChild, error ?? "");
    line.hidden = !error;
    line.classList.toggle("problem", Boolean(failing));
  }

  /** Takes a failed outcome as it arrives. Its picture, if it has one, is decoded later. */
  add(outcome, hasPicture) {
    if (!hasPicture || performance.now() - this.#pictureAt > PICTURE_WAIT_MS) this.show(outcome, null);
  }

  /** The stage soon moves on to the next picture, so this keeps a copy. */
  show({ seq, frame, error }, picture) {
    const [node, canvas] = [this.#card.find(".failed-frame"), this.#card.find(".failed-frame canvas")];
    [node.hidden, canvas.hidden] = [frame === undefined, !picture];
    setText(node.querySelector("figcaption"), `Frame ${seq} failed: ${error.message}`);
    setText(node.querySelector("code"), asText(frame, MAX_FRAME_CHARACTERS));
    if (!picture) return;
    this.#pictureAt = performance.now();
    const scale = Math.min(1, THUMBNAIL_WIDTH / Math.max(...picture.size));
    [canvas.width, canvas.height] = picture.size.map((side) => Math.ceil(side * scale));
    const pen = canvas.getContext("2d");
    pen.scale(scale, scale);
    picture.draw(pen);
  }

  clear() { this.#card.find(".failed-frame").hidden = true; }
}

// A watched stream's frames as pictures, each with its attachment: the result to draw on it.
// A picture is `{size, draw(pen), close()}`, where `draw` fills `size` as the handler saw it.

import { NDArray } from "./streamproc.js";
import { Video } from "./video.js";

// How JPEG, PNG, WebP, BMP, AVIF, TIFF and GIF files begin.
const IMAGE_FILE = /^(\xff\xd8\xff|\x89PNG|RIFF....WEBP|BM....\0\0\0\0|....ftypavi|II\*\0|MM\0\*|GIF8)/s;

/** `listener.show(picture, attachment)` gets null if there is no picture, and `explain` is told why. */
export class Pictures {
  #listener; #video; #next = null; #busy = false; #resets = 0; #hasPictures = false;

  constructor(signal, listener) {
    [this.#listener, this.#video] = [listener, new Video(listener)];
    signal.addEventListener("abort", () => this.reset());
  }

  reset() {
    this.#video.reset();
    [this.#next, this.#hasPictures] = [null, false];
    this.#resets += 1;
  }

  /** Whether the frame has a picture. With `worthShowing`, the attachment is shown even without one. */
  add(frame, attachment, worthShowing) {
    const [isVideo, image] = [Array.isArray(frame?.packets), imageOf(frame)];
    if (isVideo) this.#video.add(frame, attachment);
    else if (image) {
      // It replaces an older image that still waits, unless that is of a failed frame, which must be seen.
      if (attachment.failed || !this.#next?.[1].failed) this.#next = [image, attachment];
      if (!this.#busy) this.#decodeAll();
    } else if (worthShowing && !this.#hasPictures && frame?.detections) {
      this.#listener.explain("This stream sends boxes without pictures.");
      this.#listener.show(null, attachment);
    }
    this.#hasPictures ||= isVideo || image !== null;
    return isVideo || image !== null;
  }

  async #decodeAll() {
    for (this.#busy = true; this.#next; ) {
      const [[image, attachment], resets] = [this.#next, this.#resets];
      this.#next = null;
      const bitmap = await decode(image, attachment.bgr).catch(() => null);
      if (resets !== this.#resets) {
        bitmap?.close();
        continue;
      }
      this.#listener.explain(bitmap ? "" : "This browser cannot decode the stream's image.");
      this.#listener.show(bitmap && still(bitmap), attachment);
    }
    this.#busy = false;
  }
}

export function still(bitmap) {
  const draw = (pen) => pen.drawImage(bitmap, 0, 0);
  return { size: [bitmap.width, bitmap.height], draw, close: () => bitmap.close() };
}

/** An image file's bytes or an array of pixels, if the frame has either. */
function imageOf(frame) {
  let image = frame?.image ?? frame;
  if (image instanceof NDArray) {
    const [, , channels = 1] = image.shape;
    const isPicture = [2, 3].includes(image.shape.length) && [1, 3, 4].includes(channels);
    return isPicture && ["|u1", "<u2"].includes(image.dtype) ? image : null;
  }
  if (typeof frame?.image === "string") {
    try {
      image = Uint8Array.from(atob(image), (character) => character.charCodeAt(0));
    } catch {
      return null;
    }
  }
  if (!(image instanceof Uint8Array)) return null;
  return IMAGE_FILE.test(String.fromCharCode(...image.subarray(0, 12))) ? image : null;
}

async function decode(image, bgr) {
  if (!(image instanceof NDArray)) return createImageBitmap(new Blob([image]));
  const { data, shape: [height, width, channels = 1] } = image;
  const [pixels, shift] = [new ImageData(width, height), 8 * (data.BYTES_PER_ELEMENT - 1)];
  const [red, green, blue] = channels === 1 ? [0, 0, 0] : bgr ? [2, 1, 0] : [0, 1, 2];
  const rgba = pixels.data.fill(255);
  for (let from = 0, to = 0; to < rgba.length; from += channels, to += 4) {
    rgba[to] = data[from + red] >> shift;
    rgba[to + 1] = data[from + green] >> shift;
    rgba[to + 2] = data[from + blue] >> shift;
  }
  return createImageBitmap(pixels);
}

// Frames of H.264 or H.265 packets (docs/video.md), decoded with WebCodecs.
// With B-frames a frame's packets are not those of its own picture, so the two are paired by counting.

const NAMES = { h264: "H.264", hevc: "H.265" };
// A decoder with this many packets waiting cannot keep up, and skips to the next keyframe.
const MAX_QUEUE = 120;
// Pictures held for a frame that has not come. A hardware decoder stops when it has lent out too many.
const MAX_EARLY = 8;

export class Video {
  #listener; #decoder = null; #codec = null; #group = null; #nextIndex = null;
  // Why there is no picture, unless the reason is only the wait for a keyframe.
  #problem = "";
  // A packet's timestamp is its number, by which each picture finds its group.
  #packets = 0; #groups = [];
  // Shown in place of a picture that cannot be decoded, so that boxes and lines can still be drawn.
  #blank = null;

  /** The listener is that of `Pictures`. */
  constructor(listener) { this.#listener = listener; }

  reset() {
    if (this.#decoder && this.#decoder.state !== "closed") this.#decoder.close();
    for (const group of this.#groups.splice(0)) group.forget(Infinity);
    this.#decoder = this.#group = null;
  }

  add(frame, attachment) {
    const { packets, keyframe, index, open, skip = 0, end } = frame;
    if (index !== this.#nextIndex || this.#decoder?.decodeQueueSize > MAX_QUEUE) this.reset();
    this.#nextIndex = index + 1;
    try {
      if (keyframe && (!this.#group || !open || this.#group.ended)) this.#begin(frame);
      if (this.#group) {
        this.#group.expect(skip, attachment);
        packets.forEach((data, at) => {
          const type = keyframe && !at && this.#packets === this.#group.first ? "key" : "delta";
          this.#decoder.decode(new EncodedVideoChunk({ type, timestamp: this.#packets++, data }));
        });
        if (end && !this.#group.ended) this.#decoder.flush().catch(() => {}); // `#fail` gets the error
        this.#group.ended ||= Boolean(end);
        this.#showPairs();
      }
    } catch (error) {
      this.#fail(frame.codec, error);
    }
    if (!this.#group) this.#listener.explain(this.#problem || "Waiting for a keyframe");
    if (!this.#group && this.#problem) this.#listener.show(this.#blank, attachment);
  }

  #begin(frame) {
    const { codec, packets, size } = frame;
    this.#blank = size ? { size: shownSize(frame, ...size), draw() {}, close() {} } : null;
    if (!globalThis.VideoDecoder) throw new TypeError("no WebCodecs");
    const name = codecString(codec, packets[0]);
    if (!this.#decoder || name !== this.#codec) {
      this.reset();
      this.#decoder = new VideoDecoder({
        output: (picture) => this.#decoded(picture),
        error: (error) => this.#fail(codec, error),
      });
      this.#decoder.configure({ codec: (this.#codec = name), optimizeForLatency: true });
    }
    this.#groups.push((this.#group = new Group(frame, this.#packets)));
    if (this.#groups.length > MAX_QUEUE) this.#groups.shift().forget(Infinity);
  }

  #decoded(picture) {
    while (this.#groups[1]?.first <= picture.timestamp) this.#groups.shift().forget(Infinity);
    this.#groups[0].arrive(picture);
    this.#showPairs();
  }

  #showPairs() {
    for (const [picture, attachment] of this.#groups[0].takePairs()) {
      this.#listener.explain((this.#problem = ""));
      this.#listener.show(picture, attachment);
    }
  }

  async #fail(codec, error) {
    this.reset();
    const [name, profile] = [NAMES[codec], this.#codec];
    // Browsers differ in the error that they give for a codec that they lack.
    const support = await globalThis.VideoDecoder?.isConfigSupported({ codec: profile }).catch(() => null);
    let problem = `This browser cannot decode ${name} (${profile ?? "it has no WebCodecs"}).`;
    if (!isSecureContext) problem = `Browsers decode ${name} only on localhost or over HTTPS.`;
    else if (support?.supported) problem = `This browser failed to decode the ${name}: ${error.message}`;
    this.#listener.explain((this.#problem = `${problem} Boxes are shown without the picture.`));
  }
}

/** The pictures from one keyframe on, and the attachments of their frames, by number in display order. */
class Group {
  ended = false;
  #pictures = new Map(); #attachments = new Map(); #view; #reordered; #expected; #arrived = 0;

  constructor({ aspect, mirror, turns, delay, open }, first) {
    [this.first, this.#view, this.#reordered] = [first, { aspect, mirror, turns }, delay > 0];
    this.#expected = open ? -open[0] : 0;
  }

  expect(skip, attachment) {
    this.#expected += skip + 1;
    this.#attachments.set(this.#expected - 1, attachment);
    if (this.#attachments.size > 2 * MAX_QUEUE) this.forget(this.#expected - 2 * MAX_QUEUE);
  }

  arrive(frame) {
    // Pictures that are shown before an open keyframe need the group before it.
    if (this.#reordered && !this.#arrived && frame.timestamp !== this.first) return frame.close();
    // Without B-frames a picture's number is its packet's, even if the decoder has dropped another.
    const number = this.#reordered ? this.#arrived++ : frame.timestamp - this.first;
    if (number < this.#expected && !this.#attachments.has(number)) return frame.close(); // skipped
    this.#pictures.set(number, upright(frame, this.#view));
    if (this.#pictures.size > MAX_EARLY) this.forget(number - MAX_EARLY + 1);
  }

  *takePairs() {
    for (const [number, picture] of this.#pictures) {
      const attachment = this.#attachments.get(number);
      if (!attachment) continue;
      this.#pictures.delete(number);
      this.forget(number + 1);
      yield [picture, attachment];
    }
  }

  forget(before) {
    for (const [number, picture] of this.#pictures) {
      if (number < before && this.#pictures.delete(number)) picture.close();
    }
    for (const number of this.#attachments.keys()) if (number < before) this.#attachments.delete(number);
  }
}

function shownSize({ aspect = 1, turns = 0 }, width, height) {
  const size = [Math.round(width * aspect), height];
  return turns % 2 ? size.reverse() : size;
}

/** The picture as a player shows it: stretched, then mirrored, then turned anticlockwise. */
function upright(frame, view) {
  const stored = [frame.visibleRect.width, frame.visibleRect.height];
  const [size, [width, height]] = [shownSize(view, ...stored), shownSize({ aspect: view.aspect }, ...stored)];
  function draw(pen) {
    pen.translate(size[0] / 2, size[1] / 2);
    pen.rotate((-(view.turns ?? 0) * Math.PI) / 2);
    pen.scale(view.mirror ? -1 : 1, 1);
    pen.drawImage(frame, -width / 2, -height / 2, width, height);
  }
  return { size, draw, close: () => frame.close() };
}

/** The name that WebCodecs wants, from the profile and level in a keyframe's sequence parameter set. */
function codecString(codec, packet) {
  const isSet = codec === "hevc" ? (header) => header >> 1 === 33 : (header) => (header & 31) === 7;
  const startsUnit = (at) => packet[at - 1] === 1 && packet[at - 2] === 0 && packet[at - 3] === 0;
  const start = packet.findIndex((header, at) => isSet(header) && startsUnit(at));
  // Remove emulation prevention bytes: a 3 that keeps two zeros from looking like a start code.
  const isData = (byte, at, all) => byte !== 3 || all[at - 1] || all[at - 2];
  const set = packet.subarray(start, start + 32).filter(isData);
  const hex = (byte) => byte.toString(16).padStart(2, "0");
  if (codec !== "hevc") return `avc1.${[...set.subarray(1, 4)].map(hex).join("")}`;
  const [profile, tier, level] = [set[3] & 31, set[3] & 32 ? "H" : "L", set[14]];
  return `hev1.${profile}.${(2 ** profile).toString(16)}.${tier}${level}.${hex(set[8])}`;
}

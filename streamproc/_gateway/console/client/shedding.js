// Which waiting frames live mode drops: the rule of streamproc/_protocol/shedding.py.
// An ordinary frame is dropped for any newer one. Compressed video cannot be, because each picture needs
// those before it, back to a keyframe. So only the end of a group of pictures is ever dropped.

// When a keyframe finds more than this much video waiting, that video is dropped.
const STALE_SECONDS = 0.8;
// With this many frames of video waiting, the rest of their group is dropped as it comes.
const MAX_WAITING = 256;

function asVideo(data) {
  const { packets, keyframe, time = null } = data instanceof Map ? Object.fromEntries(data) : Object(data);
  const timed = time === null || typeof time === "number";
  return packets !== undefined && typeof keyframe === "boolean" && timed ? { keyframe, time } : null;
}

/** Tracks the frames of one queue that may still be dropped. */
export class Shedder {
  #ordinary = null; #video = []; #awaitsKeyframe = false;

  /** The frames to drop now that this one has joined the queue, which may include itself. */
  add(frame, data, keep) {
    const [dropped, video] = [this.#ordinary ? [this.#ordinary] : [], asVideo(data)];
    this.#ordinary = video || keep ? null : frame;
    if (!video) return dropped;
    if (video.keyframe) {
      if (this.#isStale(video.time)) dropped.push(...this.cut());
      this.#awaitsKeyframe = false;
    }
    if (keep) this.#video = []; // The kept frame cannot be decoded without them, so they stay too.
    else if (this.#awaitsKeyframe || this.#video.length >= MAX_WAITING) {
      this.#awaitsKeyframe = true;
      dropped.push(frame);
    } else this.#video.push({ frame, time: video.time });
    return dropped;
  }

  /** The frame has left the head of the queue. */
  take(frame) {
    if (frame === this.#ordinary) this.#ordinary = null;
    else if (frame === this.#video[0]?.frame) this.#video.shift();
  }

  /** Gives up the current group: the video that waits, and what comes before the next keyframe. */
  cut() {
    this.#awaitsKeyframe = true;
    return this.#video.splice(0).map(({ frame }) => frame);
  }

  #isStale(now) {
    const oldest = this.#video[0]?.time ?? null;
    if (now === null || oldest === null || this.#video.length >= MAX_WAITING) return true;
    return !(now >= oldest && now - oldest <= STALE_SECONDS);
  }
}

// Boxes, IDs and trails. Over a live camera a result is about a picture that has already gone by,
// so each box is moved along its velocity to the time of the picture on screen.

// In seconds of video.
const [MAX_LEAD, MAX_AGE, TRAIL, TRAIL_STEP, EASE] = [2, 15, 3, 0.1, 0.08];
const HUES = [165, 205, 330, 95, 265, 18, 185, 300];
export const TAG_HEIGHT = 21;

export class Overlay {
  #tracks = new Map();

  clear() { this.#tracks.clear(); }

  /** Takes the tracks of the picture captured at `time`. The picture captured at `now` is on screen. */
  update(tracks, time, now = null) {
    // Boxes from before a jump in time are too old to animate from.
    const isRecent = ([, old]) => time >= old.time && time - old.time < MAX_AGE;
    const before = new Map([...this.#tracks].filter(isRecent));
    this.#tracks = new Map();
    for (const track of tracks) {
      const old = before.get(track.id);
      const trail = (old?.trail ?? []).filter((point) => point.time > time - TRAIL);
      if (!(time - trail.at(-1)?.time < TRAIL_STEP)) trail.push({ time, at: foot(track.box) });
      const next = { velocity: [0, 0], ...track, time, trail, error: [0, 0, 0, 0], correctedAt: now ?? time };
      if (old && now !== null) {
        // The box glides to its corrected place, and does not jump.
        const [drawn, due] = [boxAt(old, now), boxAt(next, now)];
        next.error = drawn.map((value, index) => value - due[index]);
      }
      this.#tracks.set(track.id, next);
    }
  }

  draw(pen, { scale, shown }, time) {
    const place = (xy) => xy.map((value, at) => Math.min(Math.max(value * scale, 1), shown[at % 2] - 1));

    const current = [...this.#tracks.values()].filter((track) => time - track.time < MAX_AGE);
    for (const paint of [drawTrail, drawBox, drawLabel]) {
      for (const track of current) {
        const box = place(boxAt(track, time));
        if (box[2] <= box[0] || box[3] <= box[1]) continue; // it has left the picture
        const hue = HUES[(track.id + 7) % HUES.length] ?? HUES[0];
        pen.strokeStyle = pen.fillStyle = `hsl(${hue} 90% 64%)`;
        paint(pen, track, box, { place, width: shown[0] });
        pen.globalAlpha = 1;
      }
    }
  }
}

// The point by which lines and zones count an object.
const foot = ([x1, , x2, y2]) => [(x1 + x2) / 2, y2];

function boxAt({ box, velocity, time, error, correctedAt }, now) {
  const lead = Math.min(Math.max(now - time, 0), MAX_LEAD);
  const fade = Math.exp(-Math.max(now - correctedAt, 0) / EASE);
  return box.map((value, index) => value + velocity[index % 2] * lead + error[index] * fade);
}

function drawTrail(pen, track, box, { place }) {
  let from = foot(box);
  pen.beginPath();
  pen.arc(...from, 4, 0, 2 * Math.PI);
  pen.fill();
  pen.lineWidth = 3;
  for (const point of track.trail.toReversed()) {
    pen.globalAlpha = 1 - (track.time - point.time) / TRAIL;
    pen.beginPath();
    pen.moveTo(...from);
    pen.lineTo(...(from = place(point.at)));
    pen.stroke();
  }
}

function drawBox(pen, _track, [x1, y1, x2, y2]) {
  pen.lineWidth = 2;
  pen.beginPath();
  pen.roundRect(x1, y1, x2 - x1, y2 - y1, 4);
  pen.stroke();
}

function drawLabel(pen, { id, label }, [x1, y1], { width }) {
  const y = y1 > TAG_HEIGHT + 2 ? y1 - TAG_HEIGHT - 2 : y1;
  drawTag(pen, `${String(label).slice(0, 40)} #${id}`, [x1 - 1, y], width);
}

/** Dark text on the pen's colour, kept within a picture of this `width`. */
export function drawTag(pen, text, [left, y], width) {
  const [wide, colour] = [pen.measureText(text).width + 14, pen.fillStyle];
  const x = Math.max(0, Math.min(left, width - wide));
  pen.beginPath();
  pen.roundRect(x, y, wide, TAG_HEIGHT, 4);
  pen.fill();
  pen.fillStyle = "#0a0e13";
  pen.fillText(text, x + 7, y + TAG_HEIGHT / 2 + 1);
  pen.fillStyle = colour;
}

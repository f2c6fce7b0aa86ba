// Lines and zones, each `{kind: "lines"|"zones", name, points}`: as options, as TOML, and on the picture.

import { TAG_HEIGHT, drawTag } from "./overlay.js";

const KINDS = ["lines", "zones"];

/** Points that are all within 2 of 0 are in fractions of the picture, and may reach past its edges. */
const areFractions = (points) => points.flat().every((value) => Math.abs(value) < 2);

/** The lines and zones in a result's `places`. */
export function fromResult(places) {
  const isPoint = (point) => Array.isArray(point) && point.length === 2;
  return Object.entries(places ?? {})
    .filter(([, points]) => Array.isArray(points) && points.length > 1 && points.every(isPoint))
    .map(([name, points]) => ({
      kind: points.length === 2 ? "lines" : "zones", name, points: points.map((point) => point.map(Number)),
    }));
}

/** Fractions suit the camera at any size, whereas `size` may be that of a sender that scales it down.
 * A shape that reaches far beyond the picture stays in pixels, since its fractions would be read as pixels.
 */
export function inFractions(points, size) {
  const scaled = points.map((point) => point.map((value, axis) => Number((value / size[axis]).toFixed(4))));
  return areFractions(points) || !areFractions(scaled) ? points : scaled;
}

export function toOptions(places) {
  const ofKind = (kind) => places.flatMap((each) => (each.kind === kind ? [[each.name, each.points]] : []));
  return Object.fromEntries(KINDS.map((kind) => [kind, Object.fromEntries(ofKind(kind))]));
}

/** For a site file (docs/cameras.md), where a camera's name is its stream's ID.
 * It is an array of tables, since TOML refuses a plain table that is pasted a second time.
 */
export function toToml(camera, places) {
  const key = (name) => (/^[\w-]+$/.test(name) ? name : JSON.stringify(name).replaceAll("\x7f", "\\u007f"));
  const row = ({ name, points }) => `${key(name)} = [${points.map(([x, y]) => `[${x}, ${y}]`).join(", ")}]\n`;
  return `\n[[cameras.${key(camera)}.places]]\n${places.map(row).join("")}`;
}

export function countsText(counts) {
  return Object.entries(counts ?? {}).map(([name, count]) => `${name} ${count}`).join(" · ");
}

export function onScreen(points, { scale, shown }) {
  const factors = areFractions(points) ? shown : [scale, scale];
  return points.map((point) => point.map((value, axis) => value * factors[axis]));
}

/** `points` are in screen coordinates. A `draft` is a shape that the server does not count yet. */
export function drawPlace(pen, { kind, points, label, draft }, [width, height]) {
  pen.save();
  pen.strokeStyle = pen.fillStyle = draft ? "#fff" : "#ffd23f";
  pen.beginPath();
  for (const point of points) pen.lineTo(...point);
  if (kind === "zones") {
    pen.closePath();
    pen.globalAlpha = 0.16;
    pen.fill("evenodd");
    pen.globalAlpha = 1;
  }
  pen.setLineDash(draft ? [8, 7] : []);
  strokeWithEdge(pen);
  pen.setLineDash([]);
  if (kind === "lines" && points.length === 2) drawArrow(pen, points);
  for (const point of points) {
    pen.beginPath();
    pen.arc(...point, 4, 0, 2 * Math.PI);
    pen.fill();
  }
  const [x, y] = points.reduce((lowest, point) => (point[1] > lowest[1] ? point : lowest));
  if (label) drawTag(pen, label, [x + 8, Math.max(0, Math.min(y + 6, height - TAG_HEIGHT - 4))], width);
  pen.restore();
}

// The dark edge shows on a bright picture.
function strokeWithEdge(pen) {
  for (const [lineWidth, strokeStyle] of [[5, "#0007"], [2.5, pen.strokeStyle]]) {
    Object.assign(pen, { lineWidth, strokeStyle }).stroke();
  }
}

/** The arrow points the way that counts as "in": upwards, for a line from left to right. */
function drawArrow(pen, [[x1, y1], [x2, y2]]) {
  pen.save();
  pen.translate((x1 + x2) / 2, (y1 + y2) / 2);
  pen.rotate(Math.atan2(y2 - y1, x2 - x1));
  pen.beginPath();
  for (const point of [[0, 0], [0, -22], [-6, -14], [0, -22], [6, -14]]) pen.lineTo(...point);
  strokeWithEdge(pen);
  pen.restore();
}

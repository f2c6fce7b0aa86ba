// The tracking card's two sources. Each plays in a video element, and has `send(session, submit, stage)`,
// which sends its pictures as JPEGs, shows the results, and rejects if the source breaks.

import { capture, until } from "./panel.js";
import { still } from "./pictures.js";

const LONGEST_SIDE = 960;
const JPEG_QUALITY = 0.8;
// A camera's pictures in flight. More would only wait in the network's buffers, and arrive stale.
const MAX_PENDING = 8;
// A file pauses while this many pictures have no result, and its pictures are at least this far apart.
const [FILE_PENDING, FILE_STEP] = [2, 0.06];
// Added to the capture time when a file starts over, so that no track is carried across the jump.
const LOOP_GAP_SECONDS = 60;

/** A camera is shown without delay, and sent a few times as often as the server answers. */
export async function playCamera(video, signal) {
  const [stream, broken] = await capture(signal, "camera", { video: { width: 1280, height: 720 } });
  until(signal, () => (video.srcObject = null));
  video.srcObject = stream;
  await video.play();

  function send(session, submit, stage) {
    // `lag` is the smoothed seconds from capture to result.
    let [lag, sentAt, encoding] = [0, -Infinity, false];
    onEachPicture(video, signal, async (time) => {
      stage.advance(time);
      const blocked = encoding || session.state !== "open" || session.pending >= MAX_PENDING;
      if (blocked || time - sentAt < Math.min(Math.max(lag / 3, 1 / 40), 0.5)) return;
      [sentAt, encoding] = [time, true];
      const canvas = grab(video);
      const result = await submit(await jpeg(canvas).finally(() => (encoding = false)), time);
      if (!result) return;
      lag += (performance.now() / 1000 - time - lag) * (lag ? 0.3 : 1);
      stage.catchUp(result, time, [canvas.width, canvas.height]);
    });
    return broken;
  }
  return { send };
}

/** A file can wait, so it plays no faster than the model answers, and each result is shown on its picture. */
export async function playFile(video, signal, file) {
  const url = URL.createObjectURL(file);
  until(signal, () => {
    URL.revokeObjectURL(url);
    video.onerror = video.onloadeddata = null;
    video.removeAttribute("src");
    video.load();
  });
  const unplayable = new Error(`This browser cannot play ${file.name} as a video. Try MP4 (H.264) or WebM.`);
  const broken = new Promise((_, reject) => (video.onerror = () => reject(unplayable)));
  Object.assign(video, { src: url, loop: true });
  await Promise.race([broken, new Promise((resolve) => (video.onloadeddata = resolve))]);
  if (!video.videoWidth) throw unplayable;

  function send(_session, submit, stage) {
    let [pending, offset, played, sentAt, encoded] = [0, 0, 0, -Infinity, null];
    // A hidden page gets no picture callbacks. A pause rejects an earlier `play`, which is not an error.
    function pace() {
      if (pending < FILE_PENDING && !document.hidden) video.play().catch(() => {});
      else video.pause();
    }
    document.addEventListener("visibilitychange", pace, { signal });
    onEachPicture(video, signal, async (_, mediaTime) => {
      if (mediaTime < played) offset += played + LOOP_GAP_SECONDS;
      played = mediaTime;
      const time = offset + mediaTime;
      if (time - sentAt < FILE_STEP) return;
      [sentAt, pending] = [time, pending + 1];
      const canvas = grab(video);
      pace();
      // Pictures are sent one after another, so that the frames keep their order.
      const image = await (encoded = Promise.resolve(encoded).then(() => jpeg(canvas)));
      const result = await submit(image, time);
      if (signal.aborted) return;
      if (result) stage.show(still(canvas.transferToImageBitmap()), result, time);
      pending -= 1;
      pace();
    });
    pace();
    return broken;
  }
  return { send };
}

/** Calls `use(now, mediaTime)`, in seconds. Not every browser gives a camera's pictures a media time. */
function onEachPicture(video, signal, use) {
  let request = video.requestVideoFrameCallback(function onPicture(now, { mediaTime }) {
    request = video.requestVideoFrameCallback(onPicture);
    use(now / 1000, mediaTime);
  });
  until(signal, () => video.cancelVideoFrameCallback(request));
}

function grab(video) {
  const scale = Math.min(1, LONGEST_SIDE / Math.max(video.videoWidth, video.videoHeight));
  const size = [video.videoWidth, video.videoHeight].map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = new OffscreenCanvas(...size);
  canvas.getContext("2d", { alpha: false }).drawImage(video, 0, 0, ...size);
  return canvas;
}

async function jpeg(canvas) {
  return (await canvas.convertToBlob({ type: "image/jpeg", quality: JPEG_QUALITY })).arrayBuffer();
}

// The speech card: sends the microphone as PCM, and shows the captions that come back.

import { Captions, clock } from "./captions.js";
import { element, on, setText } from "./dom.js";
import { Panel, capture, until } from "./panel.js";
import { transcriptIn } from "./transcript.js";

// Counted in chunks of a tenth of a second. A microphone cannot be paused, so its queue needs a limit.
const MAX_PENDING = 1200;
const BARS = 60;

export function speechPanel(node, monitor, visit) {
  const panel = new Panel(node, monitor, visit, ["microphone", "language"]);
  const transcript = transcriptIn("speech", "transcript");
  transcript.interrupt(""); // a reload may have cut a sentence short
  const captions = new Captions(panel.find(".captions"), panel.find(".exports"), transcript);
  const start = () => panel.run((signal) => transcribe(panel, transcript, captions, signal));
  on(panel.control("microphone"), "click", start);
  on(panel.control("language"), "keydown", (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault(); // or the key would go on to press Stop, which gets the focus
    start();
  });
  return panel;
}

async function transcribe(panel, transcript, captions, signal) {
  const footer = panel.find(".facts");
  const [stream, gone] = await capture(signal, "microphone", { audio: true });
  // Audio is taken at the device's own rate, which every browser accepts. The handler resamples.
  const context = new AudioContext();
  until(signal, () => {
    context.close();
    footer.replaceChildren();
    transcript.interrupt("");
    captions.render();
    drawLevels(panel, []);
  });
  await context.audioWorklet.addModule(new URL("pcm.js", import.meta.url));
  const language = panel.control("language").value.trim() || undefined;
  const options = { sample_rate: context.sampleRate, language };
  const [session, id] = await panel.open(signal, "speech", "microphone", { options });
  const figures = element("span", "figures");
  footer.replaceChildren(element("span", "chip", id), figures);
  transcript.interrupt("New recording");
  const origin = transcript.entries.length ? transcript.heard : 0;
  transcript.begin(session.uid, origin);

  /** Takes the result for the audio between these seconds of the recording. */
  function show(result, from, to) {
    if (signal.aborted) return;
    if (session.uid !== transcript.uid) {
      // The session was lost. The new one counts time from this chunk, the first that it got.
      transcript.interrupt("Fresh start: some speech was lost", true);
      transcript.begin(session.uid, origin + from);
    }
    transcript.add(result, origin + to);
    captions.render();
  }

  const mono = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
  const pcm = new AudioWorkletNode(context, "pcm", mono);
  const levels = new Array(BARS).fill(0);
  let seconds = 0;
  pcm.port.onmessage = ({ data }) => {
    if (signal.aborted) return;
    if (data === null) return session.close();
    const samples = new Int16Array(data);
    const span = [seconds, (seconds += samples.length / context.sampleRate)];
    session.submit(data).then(
      (result) => show(result, ...span),
      (error) => signal.aborted || panel.frameFailed(error),
    );
    levels.shift();
    levels.push(samples.reduce((peak, sample) => Math.max(peak, Math.abs(sample)), 0) / 32768);
    drawLevels(panel, levels);
    const behind = session.pending >= 20 ? ` · ${Math.round(session.pending / 10)} s behind` : "";
    setText(figures, `${clock(seconds)} of audio${behind}`);
    if (session.pending === MAX_PENDING) finish("Recording stopped: the server is two minutes behind.");
  };
  context.createMediaStreamSource(stream).connect(pcm);

  // The first press of Stop still transcribes what was said. A second press abandons it.
  function finish(problem = "") {
    panel.problem(problem);
    panel.enter("finishing");
    panel.finish = null;
    stream.getTracks()[0].stop();
    pcm.port.postMessage("end");
  }
  panel.finish = finish;
  gone.catch((error) => finish(error.message));
  const last = await session.closed;
  if (last) show(last, seconds, seconds);
}

function drawLevels(panel, levels) {
  const bars = levels.map((level, index) => {
    const half = 0.5 + 14 * level ** 0.7;
    return `M${4 * index + 2} ${16 - half}v${2 * half}`;
  });
  panel.find(".levels path").setAttribute("d", bars.join(""));
}

// The speech card: sends the microphone as PCM, and shows the captions that come back.

import { Captions, clock } from "./captions.js";
import { element, setText } from "./dom.js";
import { Panel, capture, until } from "./panel.js";

// Counted in chunks of a tenth of a second. A microphone cannot be paused, so its queue needs a limit.
const MAX_PENDING = 1200;
const BARS = 60;

export function speechPanel(node, monitor, visit) {
  const panel = new Panel(node, monitor, visit, ["microphone", "language"]);
  const captions = new Captions(panel.find(".captions"), panel.find(".exports"), "transcript");
  panel.control("microphone").onclick = () => panel.run((signal) => transcribe(panel, captions, signal));
  return panel;
}

async function transcribe(panel, captions, signal) {
  const [stop, footer] = [panel.control("stop"), panel.find(".facts")];
  stop.onclick = () => panel.abort();
  const [stream, gone] = await capture(signal, "microphone", { audio: true });
  // Audio is taken at the device's own rate, which every browser accepts. The handler resamples.
  const context = new AudioContext();
  until(signal, () => {
    context.close();
    footer.replaceChildren();
    captions.add({ final: [], interim: "" });
    drawLevels(panel, []);
  });
  await context.audioWorklet.addModule(new URL("pcm.js", import.meta.url));
  const language = panel.control("language").value.trim() || undefined;
  const options = { sample_rate: context.sampleRate, language };
  const settings = { options, onReopen: () => captions.restart("Fresh start") };
  const [session, id] = await panel.open(signal, "speech", "microphone", settings);
  const figures = element("span", "figures");
  footer.replaceChildren(element("span", "chip", id), figures);
  captions.restart("New recording");

  const mono = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
  const pcm = new AudioWorkletNode(context, "pcm", mono);
  const levels = new Array(BARS).fill(0);
  let seconds = 0;
  pcm.port.onmessage = ({ data }) => {
    if (signal.aborted) return;
    if (data === null) return session.close();
    session.submit(data).then(
      (result) => signal.aborted || captions.add(result),
      (error) => signal.aborted || panel.frameFailed(error),
    );
    const samples = new Int16Array(data);
    seconds += samples.length / context.sampleRate;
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
    stop.onclick = () => panel.abort();
    stream.getTracks()[0].stop();
    pcm.port.postMessage("end");
  }
  stop.onclick = () => finish();
  gone.catch((error) => finish(error.message));
  const last = await session.closed;
  if (last) captions.add(last);
}

function drawLevels(panel, levels) {
  const bars = levels.map((level, index) => {
    const half = 0.5 + 14 * level ** 0.7;
    return `M${4 * index + 2} ${16 - half}v${2 * half}`;
  });
  panel.find(".levels path").setAttribute("d", bars.join(""));
}

// What the cards that send a stream share: starting, stopping, and saying what went wrong.

import { Card } from "./card.js";
import { on } from "./dom.js";

const DEVICE_PROBLEMS = {
  NotAllowedError: "is blocked for this page. Allow it in the browser's address bar.",
  NotFoundError: "was not found.",
  NotReadableError: "cannot be read. Another program may be using it.",
};

export class Panel extends Card {
  #run = null;
  /** If a run sets this, the first press of the stop button calls it. Any other press aborts the run. */
  finish = null;

  /** `idle` names the controls that the `stop` button replaces while a stream runs. */
  constructor(node, monitor, signal, idle) {
    super(node, monitor);
    this.idle = idle.map((name) => this.control(name));
    signal.addEventListener("abort", () => this.abort());
    on(this.control("stop"), "click", (event) => {
      if (event.detail > 1) return; // the second half of a double click must not abort
      const { finish } = this;
      this.finish = null;
      if (finish) finish();
      else this.abort();
    });
  }

  /** Runs `work(signal)` until it returns, throws or is aborted. Then `signal` is aborted, to clean up. */
  async run(work) {
    this.abort();
    const [run, serverRun] = [(this.#run = new AbortController()), this.monitor.run];
    this.problem("");
    this.notice("");
    this.enter("connecting");
    this.#show(true);
    try {
      await work(run.signal);
    } catch (error) {
      const loss = await this.monitor.loss(error, serverRun);
      if (run.signal.aborted) return;
      if (loss) this.notice(`${loss}, so the stream ended.`);
      else this.problem(error.message);
    }
    if (this.#run === run) this.abort();
  }

  abort() {
    if (!this.#run) return;
    this.#run.abort();
    this.#run = this.finish = null;
    this.enter("");
    this.#show(false);
  }

  /** A session that lasts no longer than `signal`, and its stream's ID.
   * If the server loses it, it starts afresh, and any `onReopen` is called.
   */
  async open(signal, handler, source, { onReopen, ...settings }) {
    const suffix = crypto.getRandomValues(new Uint32Array(1))[0].toString(36).slice(-5);
    const [id, { monitor }] = [`${source}-${suffix}`, this];
    let serverRun = monitor.run;
    const session = await monitor.client.session(handler, id, {
      ...settings,
      onLost: "reopen",
      onState: (state) => ["open", "reconnecting"].includes(state) && !signal.aborted && this.enter(state),
      onReopen: async (cause) => {
        if (!signal.aborted) onReopen?.();
        const loss = await monitor.loss(cause, serverRun);
        serverRun = monitor.run;
        if (!signal.aborted) this.notice(`${loss}, so the stream started afresh.`);
      },
    });
    until(signal, () => session.abort());
    this.follow({ handler, id }, signal);
    return [session, id];
  }

  /** Shows a frame's error. Drops are ignored, and `run` reports an error that ends the session. */
  frameFailed({ code, seq, message }) {
    if (code !== "dropped" && (seq !== null || code === "too_large")) this.problem(message);
  }

  #show(running) {
    const stop = this.control("stop");
    const hadFocus = [stop, ...this.idle].includes(document.activeElement);
    this.node.classList.toggle("running", running);
    stop.hidden = !running;
    for (const control of this.idle) control[control.tagName === "BUTTON" ? "hidden" : "disabled"] = running;
    if (hadFocus) (running ? stop : this.idle[0]).focus({ preventScroll: true });
  }
}

/** Cleans up when `signal` is aborted. If it already is, cleans up now and throws. */
export function until(signal, cleanUp) {
  if (signal.aborted) cleanUp();
  signal.throwIfAborted();
  signal.addEventListener("abort", cleanUp);
}

/** The camera's or microphone's stream, and a promise that rejects if the device goes away. */
export async function capture(signal, device, constraints) {
  if (!navigator.mediaDevices) {
    throw new Error(`Browsers allow the ${device} only on localhost or over HTTPS (see --cert and --key).`);
  }
  const stream = await navigator.mediaDevices.getUserMedia(constraints).catch((error) => {
    throw new Error(`The ${device} ${DEVICE_PROBLEMS[error.name] ?? `failed: ${error.message}`}`);
  });
  const [track] = stream.getTracks();
  until(signal, () => track.stop());
  const gone = new Promise((_, reject) => {
    track.onended = () => reject(new Error(`The ${device} was disconnected.`));
  });
  return [stream, gone];
}

// The base of the cards that follow a stream: its current state, and lines for notices and problems.

import { setState, setText } from "./dom.js";

const STATES = {
  connecting: ["Starting", "warn"], open: ["Live", "good"], reconnecting: ["Reconnecting", "warn"],
  finishing: ["Finishing", "warn"], ended: ["Ended", ""], "": ["", ""],
};

export class Card {
  #phase = ""; #trouble = null;

  constructor(node, monitor) {
    Object.assign(this, { node, monitor });
  }

  find = (selector) => this.node.querySelector(selector);
  control = (name) => this.find(`[name=${name}]`);
  problem = (text) => setText(this.find(".problem"), text);

  /** Shows a notice with the time, since it remains on the page. */
  notice(text) {
    setText(this.find(".notice"), text && `${new Date().toLocaleTimeString("en-GB")} · ${text}`);
  }

  /** Shows one of `STATES`. While the stream is connected, trouble on the server is shown instead. */
  enter(phase) {
    if (phase !== this.#phase) [this.#phase, this.#trouble] = [phase, null];
    setState(this.find(".state"), ...(this.#trouble ?? STATES[phase]));
    const isStalled = Boolean(this.#trouble) || ["reconnecting", "ended"].includes(phase);
    this.node.classList.toggle("stalled", isStalled);
  }

  /** Polls the stream's worker until `signal` is aborted. `onRow` gets the stream's row of /v1/streams. */
  follow(stream, signal, onRow) {
    const { monitor } = this;
    let [worker, run] = [null, monitor.run];
    monitor.subscribe(signal, async ({ status }) => {
      const row = status && (await monitor.find(stream));
      if (signal.aborted || !status) return;
      // A quick restart may be over between two polls.
      const now = status.workers.find(({ id }) => id === worker?.id);
      if (row && run === monitor.run && now?.restarts > worker?.restarts) {
        this.notice(`Worker ${now.id} died or froze, and was replaced. The stream keeps its state.`);
      }
      [worker, run] = [status.workers.find(({ id }) => id === row?.worker) ?? now, monitor.run];
      this.#trouble = row && ["open", "finishing"].includes(this.#phase) ? monitor.trouble(row) : null;
      this.enter(this.#phase);
      onRow?.(row);
    });
  }
}

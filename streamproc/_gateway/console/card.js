// The base of the cards that follow a stream: its current state, and lines for notices and problems.

import { setState, setText } from "./dom.js";
import { UNKNOWN, streamHealth } from "./health.js";

// An open connection proves nothing about the stream, so it is "Starting" until the server reports on it.
const PHASES = {
  connecting: { text: "Starting", tone: "warn" },
  open: { text: "Starting", tone: "warn" },
  reconnecting: { text: "Reconnecting", tone: "warn", isStopped: true },
  finishing: { text: "Finishing", tone: "warn" },
  ended: { text: "Ended", tone: "", isStopped: true },
  "": { text: "", tone: "" },
};

export class Card {
  #phase = "";

  constructor(node, monitor) {
    Object.assign(this, { node, monitor });
  }

  find = (selector) => this.node.querySelector(selector);
  control = (name) => this.find(`[name=${name}]`);
  problem = (text) => setText(this.find(".problem[role=alert]"), text);

  /** Shows a notice with the time, since it remains on the page. */
  notice(text) {
    setText(this.find(".notice"), text && `${new Date().toLocaleTimeString("en-GB")} · ${text}`);
  }

  /** Shows one of `PHASES`, until the server's next report on the stream says more. */
  enter(phase) {
    if (phase !== this.#phase) this.#showState(PHASES[(this.#phase = phase)]);
  }

  /** Polls the stream and its worker until `signal` is aborted. `onRow` gets its row of /v1/streams. */
  follow(stream, signal, onRow) {
    const { monitor } = this;
    let [worker, run] = [null, monitor.run];
    // The search for the row may hang, and must not leave an old verdict standing.
    monitor.subscribe(signal, ({ status }) => status || this.#report(null));
    monitor.subscribe(signal, async ({ status }) => {
      const row = status && (await monitor.find(stream));
      if (signal.aborted || !status) return;
      // A quick restart may be over between two polls.
      const now = status.workers.find(({ id }) => id === worker?.id);
      if (row && row.state !== "failed" && run === monitor.run && now?.restarts > worker?.restarts) {
        this.notice(`Worker ${now.id} died or froze, and was replaced. The stream keeps its state.`);
      }
      [worker, run] = [status.workers.find(({ id }) => id === row?.worker) ?? now, monitor.run];
      this.#report(row);
      onRow?.(row);
    });
  }

  #report(row) {
    const [phase, health] = [this.#phase, row ? streamHealth(row, this.monitor.status) : UNKNOWN];
    const saysMore = row?.state === "failed" || (row && phase === "finishing" && health.isStopped);
    this.#showState(phase === "open" || saysMore ? health : PHASES[phase]);
  }

  #showState(state) {
    setState(this.find(".state"), state);
    this.node.classList.toggle("stalled", Boolean(state.isStopped));
  }
}

// What the console knows of its server: the status, polled for all cards, and what it means for a stream.

import { Server } from "./client/servers.js";
import { connect } from "./streamproc.js";

const POLL_MS = 1000;
// A stream is stalled once a frame has waited this many seconds, and this many times as long as usual.
const [STALL_SECONDS, STALL_FACTOR] = [2, 3];

export class Monitor {
  /** The latest status. */
  status = null;
  /** Rises with each restart of the server. */
  run = 0;
  #server; #signal; #timer; #polling = null; #listeners = new Set();

  constructor(apiKey, signal) {
    const url = new URL("..", import.meta.url);
    [this.#server, this.#signal] = [new Server(url, apiKey), signal];
    // The client never gives up, since a card shows that it is reconnecting and has a button to stop.
    this.client = connect(url, { apiKey, reconnectFor: Infinity });
    this.refresh();
  }

  /** Calls `listener` with `{status}` or `{error}` after each poll, but never while its last call runs. */
  subscribe(signal, listener) {
    let busy = false;
    const call = async (news) => {
      if (busy || signal.aborted) return;
      busy = true;
      try {
        await listener(news);
      } finally {
        busy = false;
      }
    };
    this.#listeners.add(call);
    signal.addEventListener("abort", () => this.#listeners.delete(call));
  }

  refresh() { return (this.#polling ??= this.#poll()); }

  /** One page of /v1/streams, or null if the server does not give it. */
  page(query) { return this.#server.get("/v1/streams", query).catch(() => null); }

  /** The stream's row in that list, if it can be found. */
  async find(stream) {
    for (let after = ""; after != null; ) {
      const page = await this.page({ handler: stream.handler, q: stream.id, after });
      const row = page?.streams.find((each) => isSame(each, stream));
      if (row) return row;
      after = page?.next;
    }
    return null;
  }

  /** Why the stream in this row gets no results just now, as `[text, tone]`; null if nothing is wrong. */
  trouble({ state, worker, attached, lag, latency }) {
    const workerState = this.status.workers.find(({ id }) => id === worker)?.state;
    if (state === "asleep") return ["Asleep", ""];
    if (workerState === "hung") return ["Worker hung", "bad"];
    if (workerState === "frozen") return ["Worker frozen", "bad"];
    if (state === "waiting" || workerState === "starting") return ["Waiting for a worker", "bad"];
    if (!attached) return ["Client away", "warn"];
    const stalled = lag > Math.max(STALL_SECONDS, STALL_FACTOR * latency);
    return stalled ? [`No result for ${Math.round(lag)} s`, "warn"] : null;
  }

  /** Why a stream that was there in `run` is gone, in a user's words; null for any other error. */
  async loss({ code }, run) {
    if (code === "idle") return "The stream was idle for too long";
    if (!["shutting_down", "session_lost", "unknown_stream"].includes(code)) return null;
    await this.#polling; // this poll may have begun before the restart
    await this.refresh();
    if (this.run !== run) return "The server restarted";
    return code === "shutting_down" ? "The server stopped" : "The server lost the stream";
  }

  async #poll() {
    clearTimeout(this.#timer);
    const news = await this.client.status().then((status) => ({ status }), (error) => ({ error }));
    if (this.#signal.aborted) return;
    const [before, now] = [this.status, news.status];
    // A restarted server may have the same pid, but counts from zero again.
    if (before && now && (before.pid !== now.pid || before.cpu_seconds > now.cpu_seconds)) this.run += 1;
    [this.status, this.#polling] = [now ?? before, null];
    this.#timer = setTimeout(() => this.refresh(), POLL_MS);
    for (const listener of [...this.#listeners]) listener(news);
  }
}

/** Only an admin's rows have a `space`, and a stream without one is the key's own. */
export function isSame(a, b) {
  return a.handler === b.handler && a.id === b.id && (a.space ?? b.space) === (b.space ?? a.space);
}

// What the console knows of its server: the status and the streams with errors, polled for all cards.

import { Server } from "./client/servers.js";
import { connect } from "./streamproc.js";

const POLL_MS = 1000;
// A poll that takes longer is reported as a failure, so that a frozen server does not go on looking well.
const LATE_MS = 3000;
const EXPORT_SECONDS = 600;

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
    this.client = connect(url, { apiKey, reconnectFor: Infinity, exactFloats: true });
    this.refresh();
  }

  /** Calls `listener` with `{status, errored}` or `{error}` after each poll, unless its last call still runs.
   * `errored` is the first page of the streams that have had an error.
   */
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

  /** Resolves to the stream's export, as a Blob. */
  async export({ handler, id, space }) {
    const path = `/v1/export/${encodeURIComponent(handler)}/${encodeURIComponent(id)}`;
    return (await this.#server.request(path, space == null ? {} : { _space: space }, EXPORT_SECONDS)).blob();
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
    if (this.#signal.aborted) return;
    const late = setTimeout(() => this.#tell({ error: new Error("the server does not answer") }), LATE_MS);
    const news = await this.#ask().catch((error) => ({ error }));
    clearTimeout(late);
    if (this.#signal.aborted) return;
    const [before, now] = [this.status, news.status];
    // A restarted server may have the same pid, but counts from zero again.
    if (before && now && (before.pid !== now.pid || before.cpu_seconds > now.cpu_seconds)) this.run += 1;
    [this.status, this.#polling] = [now ?? before, null];
    this.#timer = setTimeout(() => this.refresh(), POLL_MS);
    this.#tell(news);
  }

  // One after the other, so that a wrong key counts as one try.
  async #ask() {
    const status = await this.#server.get("/v1/status");
    return { status, errored: await this.#server.get("/v1/streams", { errors: 1 }) };
  }

  #tell(news) {
    for (const listener of [...this.#listeners]) listener(news);
  }
}

/** The page's address while it watches this stream. */
export function addressOf({ handler, id, space }) {
  return `#${new URLSearchParams({ handler, id, ...(space != null && { space }) })}`;
}

/** Only an admin's rows have a `space`, and a stream without one is the key's own. */
export function isSame(a, b) {
  return a.handler === b.handler && a.id === b.id && (a.space ?? b.space) === (b.space ?? a.space);
}

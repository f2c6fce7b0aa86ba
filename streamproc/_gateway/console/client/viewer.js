// The client's side of /v1/watch, for one viewer.

import { StreamprocError, deferred, worthWaitingFor } from "./promises.js";

// Outcomes and frames that are held for a slow reader; the oldest go first.
const MAX_UNREAD_BYTES = 16 * 2 ** 20;

/** The outcomes of somebody else's stream, from now until it closes. Read them with `for await`. */
export class Viewer {
  /** "connecting" at first, then as given to `onState`. */
  state = "connecting";
  /** The stream's uid, and the options that it was opened with. */
  uid = null; options = {};
  /** How many outcomes have been missed, up to the last that was read. */
  skipped = 0;
  /** What the handler's `close` returned, once the stream has closed. */
  final;
  #settings; #connector; #frame; #first = deferred(); #change = deferred();
  #error = null; #nextSeq = null; #unread = []; #unreadBytes = 0; #frameBytes = 0; #missed = 0;

  static open(settings, makeConnector) { return new Viewer(settings, makeConnector).#first.promise; }

  constructor(settings, makeConnector) {
    this.#settings = settings;
    this.#connector = makeConnector({
      connected: () => ([this.#frame, this.#frameBytes] = [undefined, 0]),
      receive: (message, size) => this.#receive(message, size),
      disconnected: () => this.uid && this.#enter("reconnecting"),
      failed: (error) => this.#end(error),
      waiting: () => true,
      prefersReopen: () => false,
    });
  }

  async *[Symbol.asyncIterator]() {
    try {
      while (this.#unread.length || !this.#over) {
        if (!this.#unread.length) await this.#change.promise;
        else {
          const outcome = this.#take();
          this.skipped += outcome.skipped;
          yield outcome;
        }
      }
      if (this.#error) throw this.#error;
    } finally {
      this.close();
    }
  }

  /** Stops watching. The stream goes on. */
  close() {
    [this.#unread, this.#unreadBytes] = [[], 0];
    this.#end(null);
  }

  get #over() { return this.state === "closed" || this.state === "failed"; }

  #enter(state) {
    if (state === this.state) return;
    this.state = state;
    queueMicrotask(() => this.#settings.onState?.(state));
  }

  #end(error) {
    if (this.#over) return;
    this.#error = error;
    this.#connector.close();
    this.#first.reject(error);
    this.#enter(error ? "failed" : "closed");
    this.#change.resolve();
  }

  #receive(message, size) {
    const { type, seq, index, attempt, data } = message;
    if (type === "options") {
      if (this.uid && this.uid !== message.uid) this.#nextSeq = 0;
      [this.uid, this.options] = [message.uid, data ?? {}];
      this.#connector.noteAttached();
      this.#enter("open");
      this.#first.resolve(this);
    } else if (type === "frame") [this.#frame, this.#frameBytes] = [data, size];
    else if (type === "skipped") this.#missed += message.count;
    else if (type === "partial") this.#settings.onPartial?.({ seq, index, attempt, data });
    else if (type === "error" && seq == null) this.#dismissed(new StreamprocError(message));
    else if (["result", "error", "dropped"].includes(type)) this.#add(message, size + this.#frameBytes);
    else if (type === "closed") {
      this.final = data;
      this.#end(null);
    }
  }

  #add(message, size) {
    const { type, seq, data: result } = message;
    const error = type === "error" ? new StreamprocError(message) : null;
    // Unlike the server's count, a gap in `seq` also covers the time without a connection.
    const skipped = this.#nextSeq === null ? this.#missed : Math.max(0, seq - this.#nextSeq);
    const outcome = { seq, frame: this.#frame, result, error, dropped: type === "dropped", skipped };
    [this.#nextSeq, this.#frame, this.#frameBytes, this.#missed] = [seq + 1, undefined, 0, 0];
    this.#unread.push({ outcome, size });
    this.#unreadBytes += size;
    while (this.#unreadBytes > MAX_UNREAD_BYTES && this.#unread.length > 1) {
      const lost = this.#take();
      this.#unread[0].outcome.skipped += lost.skipped + 1;
    }
    this.#change.resolve();
    this.#change = deferred();
  }

  #take() {
    const { outcome, size } = this.#unread.shift();
    this.#unreadBytes -= size;
    return outcome;
  }

  #dismissed(error) {
    const passing = worthWaitingFor(error) || (error.retryable && this.uid);
    if (this.#connector.asksAgain(error) || passing) this.#connector.redial(error);
    else this.#end(error);
  }
}

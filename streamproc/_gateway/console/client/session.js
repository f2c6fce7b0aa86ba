// The client's side of the native protocol, for one session.

import { Raw, encode } from "../msgpack.js";
import { StreamprocError, deferred, failure, worthWaitingFor } from "./promises.js";
import { Shedder } from "./shedding.js";

// Limits on the answered frames that are kept to resend. Beyond them, a server restart loses the session.
const MAX_KEPT_FRAMES = 100_000;
const MAX_KEPT_BYTES = 256 * 2 ** 20;
// Room for a frame's other fields within the server's message limit.
const ENVELOPE_BYTES = 128;

/** One stream. Promises for frames settle in the order of `submit`, but for frames dropped unsent. */
export class Session {
  /** "connecting" at first, then as given to `onState`. */
  state = "connecting";
  #settings; #options; #connector; #nonce; #token; #epoch; #ack; #flyingBytes; #kept; #keptBytes;
  #opened = null; #error = null; #room = null; #first = deferred(); #final = deferred();
  #unsent = []; #flying = []; #shedder = new Shedder();
  #ending = false; #closeSent = false; #detaching = false; #mayAdopt = true;
  // Whether the server has closed an idle connection and nothing needs another.
  #dormant = false;
  // Drops that the next frame is to tell of.
  #skipped = 0;
  // An `open` on an abandoned connection may arrive late and supersede the current connection.
  // So this many `superseded` errors are our own doing, and do not end the session.
  #unansweredOpens = 0;
  // The error that ended the previous session, until a new one is open in its place.
  #loss = null;
  // From the session's first `opened`; a resume does not repeat it.
  #adoption = null;

  static open(settings, makeConnector) { return new Session(settings, makeConnector).#first.promise; }

  constructor(settings, makeConnector) {
    [this.#settings, this.#options] = [settings, new Raw(encode(settings.options))];
    this.#startAfresh();
    this.#connector = makeConnector({
      connected: () => this.#connected(),
      receive: (message) => this.#receive(message),
      disconnected: () => this.#opened && this.#enter(this.#dormant ? "idle" : "reconnecting"),
      failed: (error) => (error.code === "session_lost" ? this.#refused(error) : this.#fail(error)),
      waiting: () => this.#flying.length > 0 || this.#ending || this.state !== "open",
      prefersReopen: () => this.#mayReopen && this.#opened?.durable == null,
    });
  }

  /** Unique to the session, so it changes when `onLost: "reopen"` starts another. */
  get uid() { return this.#opened.uid; }
  /** Whether it carries on with the state that an earlier client left. */
  get adopted() { return this.#adoption !== null; }
  /** Of an adopted session: the `seq` from which its state may lack answered frames, or null. */
  get missingFrom() { return this.#adoption?.missing_from ?? null; }
  /** Those in force: an adopted session keeps the options that it was opened with. */
  get options() { return (this.#adoption ?? this.#settings).options ?? {}; }
  /** The number of frames without an outcome. */
  get pending() { return this.#flying.length + this.#unsent.length; }
  /** Resolves to the handler's final result, or rejects with what ended the session. */
  get closed() { return this.#final.promise; }

  /** Resolves to the frame's result. `data` is copied at once. Past the window a lossless session queues
   * the frame (see `room`), and a live one drops what is stale.
   * `signal` cancels the frame, and `stop` asks the handler to finish it now, keeping what it has done.
   * @param {{timeout?: number, keep?: boolean, signal?: AbortSignal, stop?: AbortSignal,
   *   onPartial?: (partial: {index: number, attempt: number, data: any}) => void}} [settings]
   */
  submit(data, { timeout, keep = false, signal, stop, onPartial } = {}) {
    if (this.#error) return Promise.reject(this.#error);
    if (this.#ending) return Promise.reject(failure("error", "a closed session takes no more frames"));
    if (timeout != null && !(timeout >= 0)) throw new RangeError(`timeout must be 0 or more, not ${timeout}`);
    const bytes = encode(data);
    const limit = this.#opened.max_message_bytes;
    if (limit && bytes.length + ENVELOPE_BYTES > limit) {
      const message = `the frame has ${bytes.length} bytes; the server's limit for a message is ${limit}`;
      return Promise.reject(failure("too_large", message));
    }
    const frame = { type: "frame", data: new Raw(bytes), timeout, keep: Boolean(keep) };
    [frame.skipped, this.#skipped] = [this.#skipped, 0];
    const entry = { frame, size: bytes.length, onPartial, asked: new Set(), ...deferred() };
    for (const [type, source] of Object.entries({ cancel: signal, stop })) {
      const ask = () => this.#ask(entry, type);
      const forget = () => source?.removeEventListener("abort", ask);
      if (source?.aborted) ask();
      source?.addEventListener("abort", ask);
      entry.promise.then(forget, forget);
    }
    this.#unsent.push(entry);
    if (this.#settings.mode === "live") {
      const stale = this.#shedder.add(entry, data, keep);
      this.#dropUnsent(stale, "a newer frame took its place before it was sent");
    }
    this.#sendWhatFits();
    return entry.promise;
  }

  /** Resolves once no frame is queued behind the window. Await it before each `submit` to bound memory. */
  async room() {
    while (this.#unsent.length) await (this.#room ??= deferred()).promise;
    if (this.#error) throw this.#error;
  }

  /** Finishes the frames already submitted, and gives `closed`. */
  close() {
    this.#ending = true;
    this.#sendWhatFits();
    return this.closed;
  }

  /** Finishes the frames already submitted, and leaves the stream on the server for a client to adopt.
   * Resolves once the server has saved the state.
   */
  detach() {
    this.#detaching ||= !this.#ending;
    return this.close();
  }

  /** Gives up at once, and lets the server free the session. */
  abort() {
    this.#connector.send({ type: "abort" });
    this.#fail(failure("cancelled", "the session was aborted"));
  }

  get #mayReopen() { return this.#settings.onLost === "reopen" && !this.#ending; }

  /** Each drop is counted in the `skipped` of the next frame. */
  #dropUnsent(entries, reason) {
    for (const entry of entries) {
      const at = this.#unsent.indexOf(entry);
      this.#unsent.splice(at, 1);
      if (at < this.#unsent.length) this.#unsent[at].frame.skipped += entry.frame.skipped + 1;
      else this.#skipped += entry.frame.skipped + 1;
      entry.reject(failure("dropped", reason));
    }
  }

  #enter(state) {
    if (state === this.state) return;
    this.state = state;
    queueMicrotask(() => this.#settings.onState?.(state));
  }

  #startAfresh() {
    this.#nonce = crypto.getRandomValues(new Uint8Array(24));
    this.#token = this.#epoch = undefined;
    this.#ack = this.#flyingBytes = this.#keptBytes = 0;
    this.#kept = [];
  }

  #fail(error) {
    if (this.#error || this.state === "closed") return;
    this.#error = error;
    for (const each of [...this.#flying, ...this.#unsent, this.#first, this.#final]) each.reject(error);
    this.#room?.resolve();
    this.#finish("failed");
  }

  #finish(state) {
    [this.#flying, this.#unsent, this.#kept] = [[], [], []];
    this.#connector.close();
    this.#enter(state);
  }

  #connected() {
    const [options, mode, nonce, token] = [this.#options, this.#settings.mode, this.#nonce, this.#token];
    const adopt = Boolean(this.#settings.adopt) && this.#mayAdopt;
    const resume = token ? { token, ack: this.#ack } : { adopt };
    this.#closeSent = false;
    this.#unansweredOpens += 1;
    this.#connector.send({ type: "open", options, mode, nonce, epoch: this.#epoch ?? 0, ...resume });
  }

  #sendWhatFits() {
    if (this.#dormant) {
      this.#dormant = false;
      this.#connector.redial(null);
    }
    if (this.state !== "open") return;
    const { window: frames, window_bytes: bytes } = this.#opened;
    const fits = ({ size }) => this.#flying.length < frames && this.#flyingBytes + size <= bytes;
    while (this.#unsent.length && (!this.#flying.length || fits(this.#unsent[0]))) {
      const entry = this.#unsent.shift();
      this.#shedder.take(entry);
      entry.frame.seq = this.#ack + this.#flying.length;
      this.#flying.push(entry);
      this.#flyingBytes += entry.size;
      this.#connector.send({ ...entry.frame, ack: this.#ack });
      for (const type of entry.asked) this.#ask(entry, type);
    }
    if (this.#unsent.length) return;
    this.#room?.resolve();
    this.#room = null;
    if (!this.#ending || this.#closeSent || (this.#detaching && this.#flying.length)) return;
    this.#connector.send(this.#detaching ? { type: "detach", ack: this.#ack } : { type: "close" });
    this.#closeSent = true;
  }

  // `type` is "cancel" or "stop". The server is told again after each time that the frame is sent.
  #ask(entry, type) {
    entry.asked.add(type);
    if (this.state === "open" && this.#flying.includes(entry)) {
      this.#connector.send({ type, seq: entry.frame.seq });
    }
  }

  #receive(message) {
    const { type, seq, index, attempt, data } = message;
    if (type === "opened") this.#attach(message);
    else if (type === "partial") this.#flying[seq - this.#ack]?.onPartial?.({ index, attempt, data });
    else if (type === "error" && seq == null) this.#dismissed(new StreamprocError(message));
    else if (["result", "error", "dropped"].includes(type)) this.#land(message);
    else if (type === "closed" || type === "detached") {
      this.#final.resolve(data);
      this.#finish("closed");
    }
  }

  #attach(opened) {
    const next = opened.next_seq;
    if (next < this.#ack - this.#kept.length) {
      return this.#refused(failure("session_lost", `the server needs frame ${next}, which was not kept`));
    }
    if (!this.#token) [this.#ack, this.#adoption] = opened.adopted ? [next, opened] : [0, null];
    [this.#opened, this.#token, this.#epoch] = [opened, opened.token, opened.epoch];
    this.#unansweredOpens -= 1;
    this.#connector.noteAttached();
    this.#enter("open");
    const loss = this.#loss;
    if (loss) queueMicrotask(() => this.#settings.onReopen?.(loss));
    this.#loss = null;
    for (const entry of [...this.#kept, ...this.#flying]) {
      if (entry.frame.seq >= next) this.#connector.send({ ...entry.frame, ack: this.#ack });
      for (const type of entry.asked ?? []) this.#ask(entry, type);
    }
    this.#sendWhatFits();
    this.#first.resolve(this);
  }

  #land(outcome) {
    const { type, seq } = outcome;
    if (seq !== this.#ack || !this.#flying.length) {
      return this.#fail(failure("bad_message", `the server answered frame ${seq}, not ${this.#ack}`));
    }
    const { frame, size, resolve, reject } = this.#flying.shift();
    this.#ack += 1;
    this.#flyingBytes -= size;
    if (type === "result") {
      resolve(outcome.data);
      this.#keep({ ...frame, backlog: outcome.backlog }, size, outcome.durable);
    } else {
      const dropped = type === "dropped";
      reject(dropped ? failure(type, "a newer frame took its place", { seq }) : new StreamprocError(outcome));
      this.#keep({ ...frame, data: null, void: true, dropped }, 0, outcome.durable);
    }
    this.#sendWhatFits();
  }

  // A server with a state directory may restart, and ask again for the frames from `durable` on.
  #keep(frame, size, durable) {
    if (this.#opened.durable == null) return;
    const kept = this.#kept;
    kept.push({ frame, size });
    this.#keptBytes += size;
    const tooMany = () => kept.length > MAX_KEPT_FRAMES || this.#keptBytes > MAX_KEPT_BYTES;
    while (kept.length && (kept[0].frame.seq < durable || tooMany())) this.#keptBytes -= kept.shift().size;
  }

  #dismissed(error) {
    if (!this.#connector.greeted && error.code !== "superseded") this.#unansweredOpens -= 1;
    // With a shared store, any gateway knows that a session is gone.
    const certain = this.#epoch != null && error.code === "session_lost";
    if (!certain && this.#connector.asksAgain(error)) this.#connector.redial(error);
    else this.#refused(error);
  }

  #refused(error) {
    if (error.code === "idle" && error.retryable) {
      this.#dormant = !this.pending && !this.#ending;
      return this.#dormant ? this.#connector.hangUp() : this.#connector.redial(null);
    }
    const stopping = error.code === "shutting_down" && this.#opened?.durable == null;
    const gone = Boolean(this.#token) && (stopping || ["session_lost", "idle"].includes(error.code));
    if (gone && this.#mayReopen) this.#abandon(error);
    else if (error.code === "superseded" && this.#unansweredOpens > 0) this.#unansweredOpens -= 1;
    else if (gone || !error.retryable || !(this.#opened || worthWaitingFor(error))) return this.#fail(error);
    this.#connector.redial(error, gone);
  }

  #abandon(loss) {
    const dropped = failure("dropped", "the session was lost before the frame was answered");
    for (const entry of this.#flying.splice(0)) entry.reject(dropped);
    this.#loss = loss;
    // A state that was lost as soon as it was adopted would be lost again, as when it cannot be read.
    this.#mayAdopt = this.#adoption?.next_seq !== this.#ack;
    this.#startAfresh();
    // A new session has not seen the start of the current group of pictures.
    this.#dropUnsent(this.#shedder.cut(), "the session was lost before the frame was sent");
  }
}

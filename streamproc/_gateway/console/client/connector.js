// Keeps a session or a viewer connected: dials, notices a dead connection, and dials again.

import { decode, encode } from "../msgpack.js";
import { failure, unavailable } from "./promises.js";
import { drop } from "./failover.js";

// In seconds: the time between checks, the silence before a ping while an answer is due and while none is,
// and the wait for a pong before a second connection is dialled.
const [TICK, QUIET, IDLE_QUIET, ANSWER] = [0.25, 0.5, 5, 1];
// A connection that is open but silent is not given up sooner than this, whatever `reconnectFor` says.
const MIN_SILENCE = 40;
// A balancer may have picked a dead gateway, so even a first dial that fails quickly is tried again.
const FIRST_TRIES = 3;

/** `listener` is told `connected()`, `receive(message, size)`, `disconnected()` and `failed(error)`.
 * It is asked whether it is `waiting()` for an answer, and whether it `prefersReopen()`: see `Failover.dial`.
 */
export class Connector {
  #failover; #reconnectFor; #exactFloats; #listener; #ticker;
  #socket = null; #search = null; #downSince = null; #pingedAt = null;
  #everConnected = false; #greeted = false; #tries = 0; #silent = 0; #buffered = 0;
  // Multiplies ANSWER. It doubles when a silent connection is replaced, which may have been only slow.
  #answerFactor = 1;

  constructor(failover, { reconnectFor, exactFloats }, listener) {
    [this.#failover, this.#listener] = [failover, listener];
    [this.#reconnectFor, this.#exactFloats] = [reconnectFor, exactFloats];
    this.#seek(null);
    this.#ticker = setInterval(() => this.#watch(), TICK * 1000);
  }

  /** Whether the server has accepted the stream on the current socket. */
  get greeted() { return this.#greeted; }

  send(message) {
    if (this.#socket?.readyState === WebSocket.OPEN) this.#socket.send(encode(message));
  }

  /** The server has accepted the stream, so the next cut is a new outage. */
  noteAttached() {
    [this.#greeted, this.#downSince] = [true, null];
    this.#failover.noteAttached();
  }

  /** Whether to dial again rather than accept this refusal. */
  asksAgain(refusal) { return this.#failover.asksAgain(refusal, this.#greeted); }

  /** `afresh` says that there is no session to come back to. */
  redial(cause, afresh = false) {
    if (afresh) this.#failover.startAfresh();
    this.hangUp();
    this.#seek(cause);
  }

  close() {
    clearInterval(this.#ticker);
    this.#stopSeeking();
    this.#socket = drop(this.#socket, 1000);
  }

  /** Closes the socket, and does not dial again until `redial`. */
  hangUp() {
    [this.#socket, this.#greeted] = [drop(this.#socket), false];
    this.#listener.disconnected();
  }

  #stopSeeking() {
    this.#search?.abort();
    this.#search = null;
  }

  async #seek(cause) {
    this.#stopSeeking();
    const { signal } = (this.#search = new AbortController());
    if (this.#downSince === null) [this.#downSince, this.#tries] = [performance.now(), 0];
    while (true) {
      // After `session_lost`, another gateway, or the same address again, is asked at once.
      if (cause && cause.code !== "session_lost") {
        if (this.#givesUp(cause)) return;
        if (this.#tries) await new Promise((resolve) => setTimeout(resolve, this.#pause()));
        if (signal.aborted) return;
      }
      this.#tries += 1;
      try {
        const socket = await this.#failover.dial(signal, this.#listener.prefersReopen());
        return signal.aborted ? drop(socket) : this.#use(socket);
      } catch (error) {
        if (signal.aborted) return;
        if (error.code !== "unavailable") return this.#listener.failed(error);
        cause = error;
      }
    }
  }

  #pause() {
    const longest = Math.min(200 + (performance.now() - this.#downSince) / 5, 2000);
    return Math.min(10 * 2 ** this.#tries, longest) * (0.5 + Math.random() / 2);
  }

  #givesUp(cause) {
    const seconds = (performance.now() - this.#downSince) / 1000;
    const limit = this.#socket ? Math.max(this.#reconnectFor, MIN_SILENCE) : this.#reconnectFor;
    if (this.#everConnected ? seconds < limit : this.#tries < FIRST_TRIES && seconds < 1) return false;
    const { code, message, retryable } = this.#failover.loss ?? cause;
    const gaveUp = failure(code, `gave up after ${limit} s: ${message}`, { retryable });
    this.#listener.failed(this.#everConnected ? gaveUp : cause);
    return true;
  }

  #use(socket) {
    this.#search = null;
    if (this.#socket) this.#answerFactor = Math.min(2 * this.#answerFactor, 64);
    // An old owner may still answer, and the `ack` that is about to be sent must be the whole truth.
    this.hangUp();
    [this.#socket, this.#everConnected] = [socket, true];
    this.#heard();
    socket.onclose = () => this.redial(unavailable("the connection was cut"));
    socket.onmessage = ({ data }) => this.#receive(new Uint8Array(data));
    this.#listener.connected();
  }

  #receive(bytes) {
    this.#heard();
    let message;
    try {
      message = decode(bytes, this.#exactFloats);
    } catch (error) {
      const invalid = failure("bad_message", `the server sent no valid message: ${error.message}`);
      return this.#listener.failed(invalid);
    }
    this.#listener.receive(message, bytes.length);
  }

  #heard() {
    [this.#silent, this.#pingedAt] = [0, null];
    if (!this.#search) return;
    this.#stopSeeking(); // the old connection answered first, so it was only slow
    this.#downSince = null;
  }

  // Time is counted in ticks and not by the clock, so that a frozen tab does not blame the server.
  #watch() {
    if (!this.#socket) return;
    // A ping would be queued behind a long upload, so the upload's progress counts as a pong.
    if (this.#socket.bufferedAmount < this.#buffered - 16384) this.#heard();
    this.#buffered = this.#socket.bufferedAmount;
    this.#silent += TICK;
    if (this.#pingedAt === null) {
      this.#answerFactor = Math.max(1, this.#answerFactor - TICK / 10);
      if (this.#silent < (this.#listener.waiting() ? QUIET : IDLE_QUIET)) return;
      this.#pingedAt = this.#silent;
      this.send({ type: "ping" });
    } else if (!this.#search && this.#silent - this.#pingedAt >= ANSWER * this.#answerFactor) {
      this.#failover.passOver();
      this.#seek(unavailable("the server does not answer"));
    }
  }
}

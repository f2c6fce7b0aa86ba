// Chooses the server that a stream connects to: at first, and after a cut or a refusal.

import { allFailed, unavailable } from "./promises.js";

// If a dial has had no answer for this long, the next server is dialled in parallel.
const PATIENCE_MS = 1000;
// A round has one dial for each server and this many more, since an address may be a load balancer.
// Each is given twice as long as the one before, in case the network is only slow.
const SPARE_DIALS = 3;
// How often a stream's home must report it lost, since a load balancer may pick the wrong gateway.
const LOSSES_TO_BELIEVE = 12;

/** A stream's "home" is the server where it was last open. With a shared store any gateway can resume a
 * session, and without one only its home can. So every server is tried, but only the home is believed
 * when it says that the session is gone.
 */
export class Failover {
  /** The latest error that said the stream is gone, while that is not yet believed. */
  loss = null;
  #order; #path; #lossesAtHome = 0;
  // The home, and the server of the latest socket.
  #home = null; #server = null;
  // The servers that have been tried in this round, and those that cannot resume the session.
  #asked = new Set(); #ruledOut = new Set();

  constructor(order, path) {
    [this.#order, this.#path] = [order, path];
  }

  /** Makes the latest socket's server the home. */
  noteAttached() {
    this.startAfresh();
    this.#home = this.#server;
    this.#order = [this.#home, ...this.#order.filter((server) => server !== this.#home)];
  }

  /** Forgets the home, because the stream has no session to resume. */
  startAfresh() {
    [this.#home, this.loss, this.#lossesAtHome] = [null, null, 0];
    this.#asked.clear();
    this.#ruledOut.clear();
  }

  /** Marks the latest socket's server as tried, so that the others come first. */
  passOver() { this.#asked.add(this.#server); }

  /** Notes a refusal on the latest socket. Returns true to dial again, and false to accept it. */
  asksAgain(error, greeted) {
    const unknown = error.code === "unknown_stream";
    const lost = unknown || error.code === "session_lost";
    this.passOver();
    if (greeted) return false;
    if (!this.#home) {
      const passing = error.retryable && error.code !== "stream_busy";
      return (passing || lost) && this.#asked.size < this.#order.length;
    }
    if (lost) this.loss = error;
    if (this.#server !== this.#home) {
      // An unknown stream does not rule the server out, because its sender may still move there.
      if (!error.retryable && !unknown) this.#ruledOut.add(this.#server);
      return true;
    }
    return lost && ++this.#lossesAtHome < LOSSES_TO_BELIEVE;
  }

  /** Tries each server once, and resolves to an open socket.
   * With `prefersReopen`, a stream accepts a reported loss if its home cannot be reached.
   */
  async dial(signal, prefersReopen) {
    if (prefersReopen && this.loss && this.#ruledOut.size) {
      return this.#firstToAnswer([this.#home], 0, signal).catch(() => Promise.reject(this.loss));
    }
    const order = this.#order.filter((server) => !this.#ruledOut.has(server));
    if (order.every((server) => this.#asked.has(server))) this.#asked.clear();
    const rank = (server) => 2 * this.#asked.has(server) + server.shunned;
    return this.#firstToAnswer(order.sort((a, b) => rank(a) - rank(b)), SPARE_DIALS, signal);
  }

  #firstToAnswer(order, spares, signal) {
    const [dials, errors] = [new Map(), []];
    let [turn, timer] = [0, 0];
    return new Promise((resolve, reject) => {
      const end = (settle, value) => {
        clearTimeout(timer);
        signal.removeEventListener("abort", cancel);
        for (const socket of dials.values()) drop(socket);
        settle(value);
      };
      const cancel = () => end(reject, signal.reason);
      const failed = (server, how) => {
        server.note(false);
        this.#asked.add(server);
        errors.push(unavailable(`${how} ${dials.get(server).url}`));
      };
      const wait = (server) => {
        const { handshakes } = server;
        timer = setTimeout(() => {
          // A browser opens one socket at a time to an address, so this one may only be in the queue.
          if (server.handshakes > handshakes) return wait(server);
          for (const slow of dials.keys()) failed(slow, "no answer from");
          next();
        }, PATIENCE_MS * 2 ** Math.max(0, turn - order.length));
      };
      const next = () => {
        clearTimeout(timer);
        if (turn >= order.length + (dials.size ? spares : 0)) return end(reject, allFailed(errors));
        const server = order[turn++ % order.length];
        drop(dials.get(server)); // an earlier dial to this server would block the new one
        const socket = server.dial(this.#path);
        dials.set(server, socket);
        socket.onopen = () => {
          dials.delete(server);
          server.note(true);
          this.#server = server;
          end(resolve, socket);
        };
        socket.onclose = () => {
          failed(server, "cannot connect to");
          dials.delete(server);
          if (turn < order.length || !dials.size) next();
        };
        wait(server);
      };
      signal.addEventListener("abort", cancel);
      next();
    });
  }
}

// Only 1000 tells the server that all it sent was read, so that it need not wait for a resume.
export function drop(socket, code = 4000) {
  if (socket) Object.assign(socket, { onopen: null, onmessage: null, onclose: null }).close(code);
  return null;
}

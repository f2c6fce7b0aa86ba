// A client's servers: how each is reached, and the questions that any of them can answer.

import { allFailed, failure, unavailable } from "./promises.js";

// In seconds: a request's timeout, the timeout when another server can answer instead, and how long a
// server that failed is tried last.
const [PATIENT, HURRIED, SHUN] = [10, 2, 10];
// The server counts wrong keys for this long.
const WRONG_KEY_SECONDS = 60;
const PAGE = 1000;

export class Server {
  /** How many websockets it has accepted. */
  handshakes = 0;
  #root; #headers = {}; #protocols = []; #failedAt = -Infinity;

  constructor(url, apiKey) {
    const base = new URL(url, globalThis.location?.href);
    if (!/^(http|ws)s?:$/.test(base.protocol)) throw failure("setup", "a URL must look like ws://HOST:PORT");
    if (apiKey && !/^[ -~]+$/.test(apiKey)) throw failure("setup", "an API key holds printable ASCII only");
    const tls = ["https:", "wss:"].includes(base.protocol) ? "s" : "";
    this.#root = `${tls}://${base.host}${base.pathname.replace(/\/+$/, "")}`;
    if (!apiKey) return;
    this.#headers = { Authorization: `Bearer ${apiKey}` };
    // A page can set no header on a websocket, and a key in the URL would end up in logs.
    const encodedKey = btoa(apiKey).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
    this.#protocols = ["streamproc", `streamproc.key.${encodedKey}`];
  }

  /** Whether it has failed recently, and so is tried last. */
  get shunned() { return performance.now() - this.#failedAt < SHUN * 1000; }

  note(answers) { this.#failedAt = answers ? -Infinity : performance.now(); }

  dial(path) {
    const socket = new WebSocket(`ws${this.#root}${path}`, this.#protocols);
    socket.binaryType = "arraybuffer";
    socket.addEventListener("open", () => (this.handshakes += 1));
    return socket;
  }

  /** Resolves to the response at `path`, if that is a success. */
  async request(path, query = {}, seconds = PATIENT) {
    const url = new URL(`http${this.#root}${path}`);
    url.search = new URLSearchParams(query);
    const request = { headers: this.#headers, signal: AbortSignal.timeout(seconds * 1000) };
    const response = await fetch(url, request).catch(() => null);
    if (response?.status === 401) throw failure("unauthorized", "the API key is missing or wrong");
    this.note(Boolean(response?.ok));
    if (response?.ok) return response;
    if (!response) throw unavailable("the server cannot be reached");
    const reason = (await response.json().catch(() => null))?.message;
    // A proxy's own rate limit is a 429 too, and says nothing about the key.
    if (response.status === 429 && /^the API key is wrong/.test(reason)) {
      throw failure("unauthorized", reason, { retry_after: WRONG_KEY_SECONDS });
    }
    throw unavailable(`the server answered ${response.status}${reason ? `: ${reason}` : ""}`);
  }

  /** Resolves to the JSON at `path`. */
  async get(path, query, seconds) {
    const answer = await (await this.request(path, query, seconds)).json().catch(() => null);
    this.note(Boolean(answer));
    if (answer) return answer;
    throw unavailable("the server's answer is not JSON");
  }
}

export class Servers {
  #all; #turn;

  constructor(urls, apiKey) {
    if (!urls.length) throw failure("setup", "the list of URLs is empty");
    this.#all = urls.map((url) => new Server(url, apiKey));
    this.#turn = Math.floor(Math.random() * urls.length);
  }

  /** The order in which a stream tries them: round-robin, or by the hash of `name` as in the Python SDK. */
  order(name) {
    const first = (name === null ? this.#turn++ : crc32(name)) % this.#all.length;
    return [...this.#all.slice(first), ...this.#all.slice(0, first)];
  }

  async status() {
    const [order, errors] = [this.#all.toSorted((a, b) => a.shunned - b.shunned), []];
    for (const server of order) {
      try {
        return await server.get("/v1/status", {}, server === order.at(-1) ? PATIENT : HURRIED);
      } catch (error) {
        if (error.code !== "unavailable") throw error;
        errors.push(error);
      }
    }
    throw allFailed(errors);
  }

  /** The streams of every server that answers. One that has moved is listed where it is attached. */
  async streams(handler, q, withErrors) {
    const seconds = this.#all.length > 1 ? HURRIED : PATIENT;
    const answers = await Promise.allSettled(this.#all.map(async (server) => {
      const found = [];
      for (let after = ""; after !== null; ) {
        const query = { handler, q, errors: withErrors ? 1 : 0, limit: PAGE, after };
        const page = await server.get("/v1/streams", query, seconds);
        found.push(...page.streams.filter(({ state }) => withErrors || state !== "failed"));
        after = page.next;
      }
      return found;
    }));
    const errors = answers.flatMap(({ reason }) => reason ?? []);
    const refusal = errors.find((error) => error.code !== "unavailable");
    if (refusal || errors.length === answers.length) throw refusal ?? allFailed(errors);
    const found = answers.flatMap(({ value }) => value ?? []).sort((a, b) => a.attached - b.attached);
    const byUid = new Map(found.map((stream) => [stream.uid, stream]));
    return [...byUid.values()].sort((a, b) => compare(a.handler, b.handler) || compare(a.id, b.id));
  }
}

const compare = (a, b) => (a > b) - (a < b);

function crc32(text) {
  let crc = -1;
  for (const byte of new TextEncoder().encode(text)) {
    crc ^= byte;
    for (let bit = 0; bit < 8; bit++) crc = (crc >>> 1) ^ (crc & 1 ? 0xedb88320 : 0);
  }
  return ~crc >>> 0;
}

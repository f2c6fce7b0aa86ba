// Judges a stream and the server from what the server reports. Green needs evidence, and is the last case.

import { age, plural, sum } from "./dom.js";

// A stream is stalled once a frame has waited this many seconds, and this many times as long as usual.
const [STALL_SECONDS, STALL_FACTOR] = [2, 3];
const [IDLE_SECONDS, RECENT_ERROR_SECONDS] = [10, 300];

/** `isStopped` says that no outcomes are coming, so that the picture on screen is an old one. */
const verdict = (text, tone, isStopped = false) => ({ text, tone, isStopped });

export const UNKNOWN = verdict("Unknown", "warn", true);

const hasRecentError = (row) => (row.last_error_seconds ?? Infinity) < RECENT_ERROR_SECONDS;

/** For a row of /v1/streams. */
export function streamHealth(row, status) {
  const { state, lag, idle_seconds: idle } = row;
  const workerState = status.workers.find(({ id }) => id === row.worker)?.state;
  if (state === "failed") return verdict(row.failing ? "Failed" : "Ended, with errors", row.failing ? "bad" : "warn", true);
  if (["hung", "frozen"].includes(workerState)) return verdict(`Worker ${workerState}`, "bad", true);
  if (state === "waiting" || workerState === "starting") return verdict("Waiting for a worker", "bad", true);
  if (row.failing) return verdict("Failing", "bad");
  if (state === "asleep") return verdict("Asleep", "", true);
  if (!row.attached) return verdict("Client away", "warn", true);
  const isStalled = lag > Math.max(STALL_SECONDS, STALL_FACTOR * row.latency);
  if (isStalled) return verdict(`No result for ${Math.round(lag)} s`, "warn", true);
  if (idle >= IDLE_SECONDS) return verdict(`No frames for ${age(idle)}`, "warn", true);
  if (!row.results) return verdict(idle === null ? "No frames yet" : "No result yet", "");
  return hasRecentError(row) ? verdict("Recent errors", "warn") : verdict("Live", "good");
}

/** `errored` is the first page of /v1/streams?errors=1. */
export function serverHealth(status, errored) {
  const { workers, gateways = [] } = status;
  const handlers = Object.values(status.handlers);
  const inState = (state) => workers.filter((worker) => worker.state === state).length;
  const streams = (test) => errored.streams.filter(test).length;
  if (!status.healthy) return verdict("Not ready", "bad");
  const troubles = [
    [inState("hung"), "worker", "hung", "bad"],
    [inState("frozen"), "worker", "frozen", "bad"],
    [streams((row) => row.failing), "stream", "failing", "bad"],
    [handlers.filter((each) => each.start_error).length, "worker", "cannot start", "bad"],
    [sum(handlers.map((each) => each.waiting)), "stream", "waiting", "warn"],
    [workers.length - inState("ready"), "worker", "not ready", "warn"],
    [gateways.filter(({ state }) => state !== "ready").length, "gateway", "not ready", "warn"],
    // Any stream beyond the first page may be failing.
    [errored.next ? errored.total : streams(hasRecentError), "stream", "had errors", "warn"],
  ];
  const [count, noun, what, tone] = troubles.find(([count]) => count) ?? [];
  return count ? verdict(`${plural(count, noun)} ${what}`, tone) : verdict("Healthy", "good");
}

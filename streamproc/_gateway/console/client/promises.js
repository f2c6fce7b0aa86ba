// The client's promises, and the error that they reject with.

/** `code` is the protocol's error code, or "dropped". `seq` is set where this is one frame's outcome. */
export class StreamprocError extends Error {
  name = "StreamprocError";

  constructor({ code, message, retryable = false, seq = null, retry_after = null }) {
    super(message);
    Object.assign(this, { code, retryable, seq, retryAfter: retry_after });
  }
}

export const failure = (code, message, more) => new StreamprocError({ code, message, ...more });
export const unavailable = (message) => failure("unavailable", message, { retryable: true });
export const allFailed = (errors) => unavailable([...new Set(errors.map((each) => each.message))].join("; "));

/** Whether to retry a stream's first open: only while a handler loads or a gateway shuts down. */
export function worthWaitingFor(refusal) {
  return ["unavailable", "shutting_down"].includes(refusal.code) && Boolean(refusal.retryAfter);
}

export function deferred() {
  const settlers = {};
  const promise = new Promise((resolve, reject) => Object.assign(settlers, { resolve, reject }));
  promise.catch(() => {}); // not every caller waits for every frame
  return { promise, ...settlers };
}

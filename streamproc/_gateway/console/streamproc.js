// streamproc's client for browsers. docs/other-clients.md is its manual; its parts are in client/.

import { Connector } from "./client/connector.js";
import { StreamprocError, failure } from "./client/promises.js";
import { Failover } from "./client/failover.js";
import { Servers } from "./client/servers.js";
import { Session } from "./client/session.js";
import { Viewer } from "./client/viewer.js";
import { Float, NDArray } from "./msgpack.js";

export { Float, NDArray, StreamprocError };

/** One server, or several gateways. Nothing is sent until a method is called.
 * @param {string|string[]} [url] With any proxy prefix. By default, the server that this module came from.
 * @param {{apiKey?: string, reconnectFor?: number, exactFloats?: boolean}} [settings] `reconnectFor` is in
 *   seconds. With `exactFloats`, a whole float in a result is a `Float`, and so can be told from an int.
 */
export function connect(url = new URL("..", import.meta.url), settings = {}) {
  const { apiKey, reconnectFor = 60, exactFloats = false } = settings;
  const servers = new Servers([url].flat(), apiKey);

  /** With `byHash`, a stream picks its first server by hash, as any client with the same URLs would. */
  function connectorTo(kind, handler, streamId, byHash, query = "") {
    if ([".", ".."].includes(streamId)) throw failure("setup", `no URL can carry the ID "${streamId}"`);
    const path = `/v1/${kind}/${encodeURIComponent(handler)}/${encodeURIComponent(streamId)}${query}`;
    const failover = new Failover(servers.order(byHash ? `${handler}/${streamId}` : null), path);
    return (listener) => new Connector(failover, { reconnectFor, exactFloats }, listener);
  }

  return {
    /** Resolves to a Session once the server has opened it.
     * @param {{options?: object, mode?: "lossless"|"live", onLost?: "raise"|"reopen", adopt?: boolean,
     *   onState?: (state: "open"|"idle"|"reconnecting"|"closed"|"failed") => void,
     *   onReopen?: (cause: StreamprocError) => void}} [settings]
     */
    async session(handler, streamId, settings = {}) {
      return Session.open(settings, connectorTo("streams", handler, streamId, settings.adopt));
    },

    /** Resolves to a Viewer of a stream that somebody else sends, once it is being watched.
     * @param {{frames?: boolean, space?: string, onState?: (state: string) => void,
     *   onPartial?: (partial: {seq: number, index: number, attempt: number, data: any}) => void}} [settings]
     */
    async watch(handler, streamId, settings = {}) {
      const flags = { _frames: Boolean(settings.frames), _partials: Boolean(settings.onPartial) };
      const query = new URLSearchParams({ _binary: true, _options: true, ...flags });
      if (settings.space != null) query.set("_space", settings.space);
      return Viewer.open(settings, connectorTo("watch", handler, streamId, true, `?${query}`));
    },

    /** Resolves to the streams that the key may see, or those with `search` in their ID. */
    streams: ({ handler = "", search = "", errors = false } = {}) => servers.streams(handler, search, errors),

    /** Resolves to the JSON of /v1/status; of several servers, the first that answers. */
    status: () => servers.status(),
  };
}

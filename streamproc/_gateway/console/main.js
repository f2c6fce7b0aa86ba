// The console: asks for a key where one is needed, and shows the cards that the server calls for.

import { callPanel } from "./call.js";
import { plural, setState, setText, sum } from "./dom.js";
import { Handlers } from "./handlers.js";
import { Monitor } from "./monitor.js";
import { speechPanel } from "./speech.js";
import { StreamList } from "./streams.js";
import { trackingPanel } from "./tracking.js";
import { WatchCard } from "./watch.js";

const KEY_ITEM = `streamproc.key:${location.pathname}`;

const byId = (id) => document.getElementById(id);
// Aborted when the API key changes, which ends all that was shown or run with the old key.
let visit = new AbortController();

/** A browser that blocks storage throws on any access. The key then lasts until a reload. */
function stored(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

function enter(apiKey) {
  visit.abort();
  const { signal } = (visit = new AbortController());
  stored((storage) => (apiKey ? storage.setItem(KEY_ITEM, apiKey) : storage.removeItem(KEY_ITEM)));
  let monitor, show;
  try {
    monitor = new Monitor(apiKey, signal);
  } catch (error) {
    return askForKey(`That is no key: ${error.message}.`);
  }
  monitor.subscribe(signal, ({ status, error }) => {
    if (error?.code === "unauthorized") return askForKey(apiKey ? "The server refused that key." : "");
    byId("console").classList.toggle("unreachable", !status);
    if (!status) return setState(byId("health"), "Unreachable", "bad");
    byId("key-form").hidden = true;
    byId("forget-key").hidden = !apiKey;
    (show ??= mount(monitor, signal))(status);
  });
}

function askForKey(problem) {
  visit.abort();
  stored((storage) => storage.removeItem(KEY_ITEM));
  byId("forget-key").hidden = true;
  byId("key-form").hidden = false;
  setState(byId("health"), "Locked", "warn");
  setText(byId("totals"), "");
  setText(byId("key-problem"), problem);
  byId("key").focus();
}

/** Makes the cards, and returns a function that shows a status in them. */
function mount(monitor, signal) {
  byId("console").replaceChildren(byId("cards").content.cloneNode(true));
  signal.addEventListener("abort", () => byId("console").replaceChildren());
  const demos = {
    tracking: trackingPanel(byId("tracking"), monitor, signal),
    speech: speechPanel(byId("speech"), monitor, signal),
  };
  const call = callPanel(byId("call"), monitor, signal);
  const handlers = new Handlers(byId("handlers"));
  const list = new StreamList(byId("streams"), monitor, signal);
  const watch = new WatchCard(byId("watch"), monitor, signal);

  // The watched stream is in the address, so that it can be sent to a colleague.
  function route() {
    const { handler, id, space } = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
    const stream = handler && id ? { handler, id, space } : null;
    watch.show(stream);
    list.select(stream);
  }
  addEventListener("hashchange", route, { signal });
  route();

  return (status) => {
    const names = Object.keys(status.handlers);
    const streams = sum(Object.values(status.handlers).map((handler) => handler.streams));
    setState(byId("health"), ...(status.healthy ? ["Healthy", "good"] : ["Not ready", "warn"]));
    setText(byId("totals"), `${plural(status.workers.length, "worker")} · ${plural(streams, "stream")}`);
    setText(byId("server-problem"), status.store_error ?? "");
    for (const name in demos) demos[name].node.classList.toggle("absent", !names.includes(name));
    call.offer(names.filter((name) => !Object.hasOwn(demos, name)));
    list.offer(names);
    handlers.update(status, monitor.run);
  };
}

byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  enter(byId("key").value.trim());
  byId("key").value = "";
};
byId("forget-key").onclick = () => {
  history.replaceState(null, "", location.pathname);
  enter(null);
};
// Abort the page's streams, or the server would keep them in case of a resume.
addEventListener("pagehide", () => visit.abort());
addEventListener("pageshow", () => enter(stored((storage) => storage.getItem(KEY_ITEM))));

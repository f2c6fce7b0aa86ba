// The console: asks for a key where one is needed, and shows the cards that the server calls for.

import { callPanel } from "./call.js";
import { saveButtons } from "./captions.js";
import { element, guardDoubleClicks, on, plural, setState, setText } from "./dom.js";
import { Handlers } from "./handlers.js";
import { serverHealth } from "./health.js";
import { Monitor } from "./monitor.js";
import { speechPanel } from "./speech.js";
import { load, store } from "./storage.js";
import { StreamList } from "./streams.js";
import { trackingPanel } from "./tracking.js";
import { forgetTranscripts, keptTranscripts, storeTranscripts } from "./transcript.js";
import { WatchCard } from "./watch.js";

const byId = (id) => document.getElementById(id);
// Aborted when the API key changes, which ends all that was shown or run with the old key.
let visit = new AbortController();

/** `isTyped` says that the key is from the form. It is stored only once the server has accepted it. */
function enter(apiKey, isTyped = false) {
  visit.abort();
  const { signal } = (visit = new AbortController());
  let monitor, show;
  try {
    monitor = new Monitor(apiKey, signal);
  } catch (error) {
    return askForKey(`That is no key: ${error.message}.`);
  }
  monitor.subscribe(signal, ({ status, errored, error }) => {
    if (error?.code === "unauthorized") {
      // The address names a stream of the key that has been revoked. One from a colleague's link stays.
      if (show || (apiKey && !isTyped)) forgetAddress();
      const reason = error.retryAfter ? "Too many tries with wrong keys." : "The server refused that key.";
      return askForKey(apiKey ? reason : "");
    }
    byId("console").classList.toggle("unreachable", !status);
    setText(byId("server-problem"), status ? status.store_error ?? "" : `No status: ${error.message}.`);
    if (!status) return setState(byId("health"), { text: "Unreachable", tone: "bad" });
    if (!show) {
      if (isTyped) forgetTranscripts();
      store("key", apiKey);
      byId("key-form").hidden = true;
      byId("unsaved").replaceChildren();
      byId("forget-key").hidden = !apiKey;
      show = mount(monitor, signal);
    }
    show(status, errored);
  });
}

function forgetAddress() { history.replaceState(null, "", location.pathname); }

function askForKey(problem) {
  visit.abort();
  store("key", null);
  byId("forget-key").hidden = true;
  byId("key-form").hidden = false;
  setState(byId("health"), { text: "Locked", tone: "warn" });
  for (const id of ["totals", "server-problem"]) setText(byId(id), "");
  setText(byId("key-problem"), problem);
  byId("unsaved").replaceChildren(...keptTranscripts().map((transcript) => element(
    "div", "controls",
    element("p", "", element("bdi", "chip", transcript.name), " Save this transcript before you connect."),
    ...saveButtons(transcript),
  )));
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
  on(window, "hashchange", route, { signal });
  route();

  return (status, errored) => {
    const names = Object.keys(status.handlers);
    setState(byId("health"), serverHealth(status, errored));
    setText(byId("totals"), plural(status.workers.length, "worker"));
    for (const name in demos) demos[name].node.classList.toggle("absent", !names.includes(name));
    call.offer(names.filter((name) => !Object.hasOwn(demos, name)));
    list.offer(names, errored.total);
    handlers.update(status, monitor.run);
  };
}

guardDoubleClicks();
on(byId("key-form"), "submit", (event) => {
  event.preventDefault();
  enter(byId("key").value.trim(), true);
  byId("key").value = "";
});
on(byId("forget-key"), "click", () => {
  forgetAddress();
  forgetTranscripts();
  askForKey("");
});
// A phone may discard a hidden tab without another event. If storage is full, the browser asks first.
on(document, "visibilitychange", storeTranscripts);
on(window, "beforeunload", (event) => storeTranscripts() || event.preventDefault());
// Abort the page's streams, or the server would keep them in case of a resume.
on(window, "pagehide", () => visit.abort());
on(window, "pageshow", () => enter(load("key")));

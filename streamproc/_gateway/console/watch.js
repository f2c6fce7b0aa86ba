// The card that follows somebody else's stream: it keeps a viewer connected, and exports the stream.

import { Card } from "./card.js";
import { Display } from "./display.js";
import { download, duration, figure, on, plural, setText } from "./dom.js";
import { addressOf } from "./monitor.js";
import { until } from "./panel.js";
import { Timing } from "./timing.js";
import { transcriptIn } from "./transcript.js";

export class WatchCard {
  #slot; #monitor; #watching = null;
  // The lines and zones drawn on each stream, by its address. Closing the card does not lose them.
  #drafts = new Map();

  constructor(slot, monitor, signal) {
    [this.#slot, this.#monitor] = [slot, monitor];
    signal.addEventListener("abort", () => this.show(null));
    // The focus stays in the list when a stream is opened from there.
    on(slot.closest(".operations"), "keydown", (event) => {
      const isTaken = event.defaultPrevented || event.target.type === "search";
      if (event.key === "Escape" && !isTaken) location.hash = "";
    });
  }

  /** Each stream gets a new card, so that nothing of the one before can stay. */
  show(stream) {
    this.#watching?.abort();
    this.#slot.hidden = !stream;
    this.#slot.replaceChildren();
    if (!stream) return;
    this.#slot.append(document.getElementById("viewer").content.cloneNode(true));
    const { signal } = (this.#watching = new AbortController());
    const [card, address, { id }] = [new Card(this.#slot, this.#monitor), addressOf(stream), stream];
    if (!this.#drafts.has(address)) this.#drafts.set(address, new Set());
    const kept = { id, transcript: transcriptIn("watch", id, address), drafts: this.#drafts.get(address) };
    setText(card.find("h2 bdi"), id);
    on(card.control("close"), "click", () => (location.hash = ""));
    on(card.control("export"), "click", () => exportStream(card, stream));
    keepWatching(card, new Display(card, kept, signal), stream, signal);
    this.#slot.scrollIntoView({ block: "nearest" });
  }
}

async function exportStream(card, stream) {
  const [button, line] = [card.control("export"), card.find(".exported")];
  if (button.ariaDisabled) return;
  button.ariaDisabled = "true";
  try {
    const name = download(stream.id, "export", await card.monitor.export(stream));
    const target = ["tracking", "speech"].includes(stream.handler) ? "" : "=FILE.py:CLASS";
    setText(line, `To run it again: streamproc replay ${name} ${stream.handler}${target}`);
    line.classList.remove("problem");
  } catch (error) {
    setText(line, `Not exported: ${error.message}`);
    line.classList.add("problem");
  }
  button.ariaDisabled = null;
}

/** A stream that ends is watched again if it comes back, as when its client or the server restarts. */
async function keepWatching(card, display, stream, signal) {
  const [{ monitor }, timing] = [card, new Timing()];
  let [uid, run, onListed] = [null, monitor.run, null];
  card.node.append(timing.node);
  card.enter("connecting");
  card.follow(stream, signal, (row) => {
    describe(card, stream, row);
    timing.update(row?.timing);
    if (!row) return;
    display.failure.describe(row);
    // A failed stream cannot be watched, and its last error says more than the refusal does.
    if (row.state === "failed") card.problem("");
    else onListed?.();
  });

  async function begin(viewer) {
    if (viewer.uid === uid) return;
    const [isFirst, before] = [uid === null, run];
    uid = viewer.uid;
    display.begin(viewer, isFirst);
    card.notice("");
    await monitor.refresh();
    run = monitor.run;
    if (isFirst || signal.aborted) return;
    const cause = run === before ? "Its client opened it again" : "The server restarted";
    card.notice(`${cause}, so the stream started afresh.`);
  }

  while (!signal.aborted) {
    let viewer = null;
    try {
      viewer = await monitor.client.watch(stream.handler, stream.id, {
        frames: true,
        space: stream.space,
        onPartial: (partial) => display.partial(partial),
        onState(state) {
          if (signal.aborted || !["open", "reconnecting"].includes(state)) return;
          card.enter(state);
          if (viewer) begin(viewer); // it may have found another session under the same ID
        },
      });
      until(signal, () => viewer.close());
      card.problem("");
      begin(viewer);
      for await (const outcome of viewer) display.outcome(outcome);
      if (signal.aborted) return;
      card.notice("Its client closed the stream.");
    } catch (error) {
      const loss = uid && (await monitor.loss(error, run));
      if (signal.aborted) return;
      if (loss) card.notice(monitor.run === run ? "The stream ended." : `${loss}, so the stream ended.`);
      else card.problem(error.message);
    }
    display.end(viewer?.final);
    card.enter("ended");
    await new Promise((resolve) => (onListed = resolve));
  }
}

function describe(card, { handler }, row) {
  setText(card.find(".where"), row?.worker ?? handler);
  setText(card.find("header .figures"), !row ? "" : [
    `${figure(row.rate)}/s`,
    row.latency !== null && duration(row.latency),
    row.dropped && `${figure(row.dropped)} dropped`,
    row.errors && plural(row.errors, "error"),
  ].filter(Boolean).join(" · "));
}

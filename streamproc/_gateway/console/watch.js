// The card that shows somebody else's stream live: as pictures, as captions, or as raw results.

import { Captions } from "./captions.js";
import { Card } from "./card.js";
import { duration, figure, plural, setText } from "./dom.js";
import { Editor } from "./editor.js";
import { Log } from "./log.js";
import { until } from "./panel.js";
import { Pictures } from "./pictures.js";
import { Stage } from "./stage.js";

export class WatchCard {
  #slot; #monitor; #watching = null;

  constructor(slot, monitor, signal) {
    [this.#slot, this.#monitor] = [slot, monitor];
    signal.addEventListener("abort", () => this.show(null));
    slot.onkeydown = (event) => event.key === "Escape" && !event.defaultPrevented && (location.hash = "");
  }

  /** Each stream gets a new card, so that nothing of the one before can stay. */
  show(stream) {
    this.#watching?.abort();
    this.#slot.hidden = !stream;
    this.#slot.replaceChildren();
    if (!stream) return;
    this.#slot.append(document.getElementById("viewer").content.cloneNode(true));
    const { signal } = (this.#watching = new AbortController());
    const card = new Card(this.#slot, this.#monitor);
    setText(card.find("h2 bdi"), stream.id);
    card.control("close").onclick = () => (location.hash = "");
    keepWatching(card, stream, signal);
    this.#slot.scrollIntoView({ block: "nearest" });
  }
}

/** A stream that ends is watched again if it comes back, as when its client or the server restarts. */
async function keepWatching(card, stream, signal) {
  const [{ monitor }, display] = [card, new Display(card, stream, signal)];
  let [uid, run, onListed] = [null, monitor.run, null];
  card.enter("connecting");
  card.follow(stream, signal, (row) => {
    describe(card, stream, row);
    if (row) onListed?.();
  });

  async function begin(viewer) {
    if (viewer.uid === uid) return;
    const [isFirst, before] = [uid === null, run];
    uid = viewer.uid;
    display.begin(viewer.options, isFirst);
    card.notice("");
    await monitor.refresh();
    run = monitor.run;
    if (isFirst || signal.aborted) return;
    const cause = run === before ? "Its client opened it again" : "The server restarted";
    card.notice(`${cause}, so the stream started afresh.`);
  }

  while (!signal.aborted) {
    try {
      let viewer = null;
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
      display.end(viewer.final);
      card.notice("Its client closed the stream.");
    } catch (error) {
      const loss = uid && (await monitor.loss(error, run));
      if (signal.aborted) return;
      if (loss) card.notice(monitor.run === run ? "The stream ended." : `${loss}, so the stream ended.`);
      else card.problem(error.message);
    }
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
  setText(card.find(".last-error"), row?.last_error ? `Last error: ${row.last_error}` : "");
}

/** A chain's option may also be given as "STAGE.NAME", or in a map under its stage's name. */
function optionOf(options, name) {
  const ofStage = ([key, value]) => (key.endsWith(`.${name}`) ? value : value?.[name]);
  const stages = Object.entries(options).filter(([key]) => !["lines", "zones", "counts"].includes(key));
  return options[name] ?? stages.map(ofStage).find((value) => value != null);
}

/** Picks a view by the shape of frames and results, not by the handler's name, so it suits any handler. */
class Display {
  #card; #stage; #editor; #pictures; #captions; #log; #places; #bgr;
  // "pictures" or "captions", once a result has been one of them.
  #kind = null;

  constructor(card, { id }, signal) {
    this.#card = card;
    this.#stage = new Stage(card.find("canvas"), signal);
    this.#editor = new Editor(card.find(".places"), this.#stage, { camera: id });
    this.#captions = new Captions(card.find(".captions"), card.find(".exports"), id);
    this.#log = new Log(card.find(".answers"));
    this.#pictures = new Pictures(signal, {
      show: (picture, { result, time, places }) => {
        this.#stage.show(picture, result, time);
        this.#editor.update(result?.counts, places);
        this.#card.problem(typeof result?.warning === "string" ? result.warning : "");
      },
      explain: (text) => setText(card.find(".explanation"), text),
    });
    card.control("raw").onchange = () => this.#arrange();
    this.#arrange();
  }

  begin(options, isFirst) {
    const [lines, zones, bgr] = ["lines", "zones", "bgr"].map((name) => optionOf(options, name));
    [this.#places, this.#bgr] = [{ lines, zones }, bgr];
    this.#pictures.reset();
    this.#stage.clear();
    if (isFirst) return;
    this.#captions.restart("Fresh start");
    this.#log.mark("Fresh start");
  }

  partial({ seq, ...partial }) {
    if (this.#showsRaw) this.#log.partial(seq, partial);
  }

  outcome({ seq, frame, result, error, dropped, skipped }) {
    if (!error && !dropped) this.#result(frame, result);
    if (skipped && this.#kind === "captions") this.#captions.mark("Some results were missed");
    if (!this.#showsRaw) return;
    if (skipped) this.#log.mark(`${plural(skipped, "result")} missed`);
    if (error) this.#log.error(error, seq);
    else if (!dropped) this.#log.value(String(seq), result, { of: seq });
  }

  end(final) {
    if (Captions.suits(final)) this.#captions.add(final);
    this.#log.value("closed", final);
  }

  get #showsRaw() { return !this.#kind || this.#card.control("raw").checked; }

  #result(frame, result) {
    // Of a list of pictures, the last is the one to show.
    if (Array.isArray(frame) && Array.isArray(result)) [frame, result] = [frame.at(-1), result.at(-1)];
    if (Captions.suits(result)) {
      this.#become("captions");
      return this.#captions.add(result);
    }
    const { lines, zones, time = performance.now() / 1000 } = Object(frame);
    if (lines) this.#places = { ...this.#places, lines };
    if (zones) this.#places = { ...this.#places, zones };
    const hasBoxes = Stage.suits(result);
    const attachment = { result, time, places: this.#places, bgr: this.#bgr };
    if (!this.#pictures.add(frame, attachment, hasBoxes) && !hasBoxes) return;
    // If the result cannot be drawn on the picture, it is also shown as text.
    if (!this.#kind && !hasBoxes) this.#card.control("raw").checked = true;
    this.#become("pictures");
  }

  #become(kind) {
    if (kind === this.#kind) return;
    this.#kind = kind;
    this.#arrange();
  }

  #arrange() {
    for (const kind of ["pictures", "captions"]) this.#card.find(`.as-${kind}`).hidden = kind !== this.#kind;
    this.#card.find(".answers").hidden = !this.#showsRaw;
    this.#card.control("raw").parentNode.hidden = !this.#kind;
  }
}

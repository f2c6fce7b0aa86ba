// Shows a watched stream's outcomes as pictures, as captions, or as raw results.
// It picks a view by the shape of frames and results, not by the handler's name, so it suits any handler.

import { Captions } from "./captions.js";
import { on, plural, setText } from "./dom.js";
import { Editor } from "./editor.js";
import { Failure } from "./failure.js";
import { Log } from "./log.js";
import { Pictures } from "./pictures.js";
import { Stage } from "./stage.js";
import { Transcript } from "./transcript.js";

/** A chain's option may also be given as "STAGE.NAME", or in a map under its stage's name. */
function optionOf(options, name) {
  const ofStage = ([key, value]) => (key.endsWith(`.${name}`) ? value : value?.[name]);
  const stages = Object.entries(options).filter(([key]) => !["lines", "zones", "counts"].includes(key));
  return options[name] ?? stages.map(ofStage).find((value) => value != null);
}

export class Display {
  #card; #stage; #editor; #pictures; #transcript; #captions; #log; #bgr;
  // "pictures" or "captions", once a result has been one of them.
  #kind = null;

  /** `transcript` and `drafts` may hold what an earlier card for this stream has left. */
  constructor(card, { id, transcript, drafts }, signal) {
    [this.#card, this.#transcript, this.failure] = [card, transcript, new Failure(card)];
    this.#stage = new Stage(card.find(".stage canvas"), signal);
    this.#editor = new Editor(card.find(".places"), this.#stage, { camera: id, drawn: drafts });
    this.#captions = new Captions(card.find(".captions"), card.find(".exports"), transcript);
    this.#log = new Log(card.find(".answers"));
    this.#pictures = new Pictures(signal, {
      show: (picture, { result, time, failed }) => {
        if (failed) this.failure.show(failed, picture);
        if (picture || !failed) this.#stage.show(picture, result, time);
      },
      explain: (text) => setText(card.find(".explanation"), text),
    });
    if (transcript.segments.length) this.#kind = "captions";
    on(card.control("raw"), "change", () => this.#arrange());
    this.#arrange();
  }

  begin({ uid, options }, isFirst) {
    this.#bgr = optionOf(options, "bgr");
    this.#pictures.reset();
    this.#stage.clear();
    this.failure.clear();
    if (!isFirst) this.#log.mark("Fresh start");
    const transcript = this.#transcript;
    if (transcript.uid === uid) return this.#missed();
    transcript.interrupt("Fresh start");
    transcript.begin(uid, transcript.heardByNow);
    this.#captions.render();
  }

  partial({ seq, ...partial }) {
    if (this.#showsRaw) this.#log.partial(seq, partial);
  }

  outcome(outcome) {
    const { seq, result, error, dropped, skipped } = outcome;
    if (skipped) this.#missed();
    if (Transcript.suits(result)) this.#addCaptions(result);
    else if (!dropped) this.#addPicture(outcome);
    if (!this.#showsRaw) return;
    if (skipped) this.#log.mark(`${plural(skipped, "result")} missed`);
    if (error) this.#log.error(error, seq);
    else if (!dropped) this.#log.value(String(seq), result, { of: seq });
  }

  /** `final` is undefined if the stream was lost, and not closed. */
  end(final) {
    if (Transcript.suits(final)) this.#addCaptions(final);
    if (final !== undefined) this.#log.value("closed", final);
    this.#transcript.interrupt("");
    this.#captions.render();
  }

  get #showsRaw() { return !this.#kind || this.#card.control("raw").checked; }

  #missed() {
    if (this.#kind !== "captions") return;
    this.#transcript.interrupt("Some results were missed", true);
    this.#captions.render();
  }

  #addCaptions(result) {
    this.#become("captions");
    this.#transcript.add(result);
    this.#captions.render();
  }

  #addPicture(outcome) {
    let { frame, result } = outcome;
    // Of a list of pictures, the last is the one to show.
    if (Array.isArray(frame) && Array.isArray(result)) [frame, result] = [frame.at(-1), result.at(-1)];
    const { time = performance.now() / 1000 } = Object(frame);
    const [hasBoxes, failed] = [Stage.suits(result), outcome.error && outcome];
    const hasPicture = this.#pictures.add(frame, { result, time, failed, bgr: this.#bgr }, hasBoxes);
    if (failed) this.failure.add(failed, hasPicture);
    if (!hasPicture && !hasBoxes) return;
    if (!failed) {
      this.#editor.update(Object(result));
      this.#card.problem(typeof result?.warning === "string" ? result.warning : "");
    }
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

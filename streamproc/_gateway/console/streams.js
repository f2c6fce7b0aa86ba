// The list of streams. The server searches and pages it, so thousands cost no more than one page.

import { age, duration, element, figure, keepViews, on, setOptions, setState, setText } from "./dom.js";
import { UNKNOWN, streamHealth } from "./health.js";
import { addressOf, isSame } from "./monitor.js";

const PAGE = 50;

export class StreamList {
  #monitor; #rows = new Map(); #selected = null; #next = null; #requests = 0;
  // The cursor of each page up to the one that is shown.
  #cursors = [""];

  constructor(node, monitor, signal) {
    [this.node, this.#monitor] = [node, monitor];
    const turn = (cursors) => {
      [this.#cursors, this.#next] = [cursors, null];
      this.#find(".rows").scrollTop = 0;
      this.#load();
    };
    on(this.#find("[role=search]"), "input", () => turn([""]));
    on(this.#control("previous"), "click", () => this.#cursors[1] && turn(this.#cursors.slice(0, -1)));
    on(this.#control("next"), "click", () => this.#next && turn([...this.#cursors, this.#next]));
    on(node, "keydown", (event) => this.#move(event));
    on(window, "keydown", (event) => {
      if (event.key !== "/" || event.target.matches("input:not([type=checkbox]), select")) return;
      event.preventDefault();
      this.#control("search").select();
      this.#control("search").focus();
    }, { signal });
    monitor.subscribe(signal, ({ status }) => status && this.#load());
    monitor.subscribe(signal, ({ status }) => status || this.#doubt());
    this.#load();
  }

  /** `errored` is the number of streams that have had an error. */
  offer(handlers, errored) {
    setText(this.#find(".errored"), errored ? figure(errored) : "");
    setOptions(this.#control("handler"), [["", "All handlers"], ...handlers.map((name) => [name, name])]);
  }

  /** Marks the stream that is being watched. When there is none, its row gets the focus back. */
  select(stream) {
    const [rows, before] = [[...this.#rows.values()], this.#selected];
    this.#selected = stream;
    for (const row of rows) row.mark(stream);
    if (stream || !before) return;
    (rows.find((row) => isSame(row.stream, before))?.link ?? this.#control("search")).focus();
  }

  #find(selector) { return this.node.querySelector(selector); }
  #control(name) { return this.#find(`[name=${name}]`); }

  #move(event) {
    const stops = [this.#control("search"), ...this.node.querySelectorAll("tbody a")];
    const [step, at] = [{ ArrowDown: 1, ArrowUp: -1 }[event.key], stops.indexOf(event.target)];
    if (!step || at < 0) return;
    event.preventDefault();
    stops[at + step]?.focus();
  }

  async #load() {
    const [q, handler] = [this.#control("search").value.trim(), this.#control("handler").value];
    const [mine, errors] = [++this.#requests, this.#control("errors").checked && { errors: 1 }];
    const after = this.#cursors.at(-1);
    const page = await this.#monitor.page({ handler, q, ...errors, limit: PAGE, after });
    if (mine !== this.#requests) return;
    if (!page) return this.#doubt();
    if (!page.streams.length && this.#cursors.length > 1) {
      this.#cursors.pop();
      return this.#load();
    }
    const streams = new Map(page.streams.map((each) => [addressOf(each), each]));
    keepViews(this.#find("tbody"), this.#rows, streams.keys(), (key) => new Row(key, streams.get(key)));
    let tabStop = true;
    for (const [key, stream] of streams) {
      const row = this.#rows.get(key);
      row.update(stream, streamHealth(stream, this.#monitor.status));
      row.mark(this.#selected);
      // Tab passes the list in one step, and the arrow keys move within it.
      [row.link.tabIndex, tabStop] = [tabStop ? 0 : -1, false];
    }
    this.#next = page.next;
    this.#describe(page, Boolean(q || handler || errors));
  }

  #doubt() {
    for (const row of this.#rows.values()) row.showState(UNKNOWN);
  }

  #describe({ streams, total, next }, filtered) {
    const before = (this.#cursors.length - 1) * PAGE;
    const range = [before + 1, before + streams.length].map(figure).join("–");
    const none = filtered ? "No stream matches." : "No streams yet. Each will be here, to watch live.";
    setText(this.#find(".total"), total ? figure(total) : "");
    setText(this.#find(".empty"), streams.length ? "" : none);
    setText(this.#find(".range"), `${range} of ${figure(total)}`);
    this.#find("table").hidden = !streams.length;
    this.#find("footer").hidden = !before && !next;
    // Unlike `disabled`, this leaves the focus on the button at the last page.
    this.#control("previous").ariaDisabled = String(!before);
    this.#control("next").ariaDisabled = String(!next);
  }
}

class Row {
  #state = element("span", "state");
  #figures = ["rate", "lag", "errors"].map((name) => element("span", name));
  #reason = element("small", "muted");
  #when = element("small", "muted");

  constructor(href, stream) {
    const { handler, id, space } = (this.stream = stream);
    this.link = Object.assign(element("a", "", element("bdi", "", id)), { href, title: id });
    const owner = element("small", "muted", space ? `${handler} · ${space.slice(0, 8)}` : handler);
    const name = Object.assign(element("th", "", this.link, owner), { scope: "row" });
    const cells = this.#figures.map((each) => element("td", "number", each));
    cells[2].append(this.#when);
    this.node = element("tr", "", name, element("td", "", this.#state, this.#reason), ...cells);
    on(this.node, "click", (event) => this.link.contains(event.target) || this.link.click());
  }

  mark(selected) { this.link.ariaCurrent = selected && isSame(this.stream, selected) ? "true" : null; }

  showState(health) { setState(this.#state, health); }

  update({ rate, lag, latency, errors, last_error: error, last_error_seconds: seconds }, health) {
    this.showState(health);
    const texts = [`${figure(rate)}/s`, duration(Math.max(lag, latency) || null), figure(errors)];
    this.#figures.forEach((cell, index) => setText(cell, texts[index]));
    this.#figures[2].classList.toggle("bad", errors > 0);
    setText(this.#reason, (this.#reason.title = error ?? ""));
    setText(this.#when, seconds == null ? "" : `${age(seconds)} ago`);
  }
}

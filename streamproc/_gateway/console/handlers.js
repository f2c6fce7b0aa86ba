// A card for each handler: its charts, its workers, and the streams pinned to each.
// /v1/status gives running totals, so every figure is the difference between two samples.

import { Chart } from "./chart.js";
import { element, keepViews, plural, setState, setText, sum } from "./dom.js";
import { Timing } from "./timing.js";

// The number of samples that each figure spans. With fewer, a slow model's figures would flicker.
const SPAN = 3;
const LISTED_STREAMS = 12;
const CHARTS = [
  { name: "results", title: "Results", unit: "/s", meaning: "Frames answered with a result" },
  { name: "batch", title: "Batch size", unit: "per call", meaning: "Mean items in a batched call" },
  { name: "latency", title: "Latency", unit: "ms", meaning: "Mean time from a frame's arrival to result" },
  { name: "drops", title: "Dropped", unit: "/s", meaning: "Live frames that gave way to a newer one" },
];

export class Handlers {
  #views = new Map();
  #samples = [];

  constructor(node) {
    this.node = node;
  }

  /** A restarted server has another `run`, and counts from zero again. */
  update(status, run) {
    const sample = { ...status, run, time: performance.now() / 1000 };
    this.#samples = [...this.#samples.filter((each) => each.run === run).slice(-SPAN), sample];
    keepViews(this.node, this.#views, Object.keys(status.handlers), (name) => new HandlerCard(name));
    for (const view of this.#views.values()) view.update(sample, this.#samples[0]);
  }
}

class HandlerCard {
  #summary = element("p", "muted figures");
  #problem = element("p", "problem");
  #charts = CHARTS.map((chart) => new Chart(chart));
  #timing = new Timing();
  #list = element("ul", "workers");
  #rows = new Map();

  constructor(name) {
    this.name = name;
    const header = element("header", "", element("h2", "mono", name), this.#summary);
    const charts = element("div", "charts", ...this.#charts.map((chart) => chart.node));
    const parts = [header, this.#problem, charts, this.#timing.node, this.#list];
    this.node = element("section", "card handler", ...parts);
  }

  update(now, before) {
    const handler = now.handlers[this.name];
    const workers = now.workers.filter((worker) => worker.handler === this.name);
    const { result = 0, dropped = 0, ...failed } = handler.outcomes;
    const errors = sum(Object.values(failed));
    setText(this.#summary, [
      plural(handler.streams, "stream"),
      handler.waiting && `${handler.waiting} waiting for a worker`,
      handler.refused && `${handler.refused} refused for load`,
      plural(result, "result"),
      errors && plural(errors, "error"),
      handler.replayed_frames && `${handler.replayed_frames} replayed`,
    ].filter(Boolean).join(" · "));
    this.#summary.title = Object.entries(failed).map(([code, count]) => `${code}: ${count}`).join(", ");
    setText(this.#problem, handler.start_error ? `A worker cannot start: ${handler.start_error}` : "");
    this.#timing.update(handler.timing);

    keepViews(this.#list, this.#rows, workers.map((worker) => worker.id), (id) => new WorkerRow(id));
    for (const worker of workers) this.#rows.get(worker.id).update(worker);

    if (now === before) return;
    const old = before.handlers[this.name];
    const oldWorkers = new Map(before.workers.map((worker) => [worker.id, worker]));
    const gain = (key) => sum(workers.map((each) => each[key] - (oldWorkers.get(each.id)?.[key] ?? 0)));
    const [seconds, results] = [now.time - before.time, result - (old.outcomes.result ?? 0)];
    const values = [
      results / seconds,
      gain("batches") ? gain("items") / gain("batches") : null,
      results ? (1000 * (handler.result_seconds - old.result_seconds)) / results : null,
      (dropped - (old.outcomes.dropped ?? 0)) / seconds,
    ];
    this.#charts.forEach((chart, index) => chart.push(values[index]));
  }
}

class WorkerRow {
  #state = element("span", "state");
  #place = element("span", "muted");
  #chips = element("span", "chips");
  #more = element("span", "muted");
  #streams = new Map();

  constructor(id) {
    const about = element("span", "about", element("span", "mono", id), this.#state, this.#place);
    this.node = element("li", "", about, element("span", "streams", this.#chips, this.#more));
  }

  update({ state, device, node, pid, restarts, load, streams, stream_ids: ids }) {
    const tone = { ready: "good", frozen: "bad", hung: "bad" }[state] ?? "warn";
    setState(this.#state, { text: state, tone });
    const facts = [device, node, streams && `${Math.round(100 * load)}% load`, restarts && plural(restarts, "restart")];
    setText(this.#place, facts.filter(Boolean).join(" · "));
    this.#place.title = pid ? `pid ${pid}` : "";
    const listed = ids.slice(0, LISTED_STREAMS);
    keepViews(this.#chips, this.#streams, listed, (id) => ({
      node: Object.assign(element("bdi", "chip", id), { title: id }),
    }));
    const rest = streams - listed.length;
    setText(this.#more, !streams ? "no streams" : rest ? `+${rest.toLocaleString("en")}` : "");
  }
}

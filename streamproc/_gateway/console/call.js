// The card for any other handler: frames typed as JSON share one stream, so its state shows in the results.

import { on, setOptions } from "./dom.js";
import { Log } from "./log.js";
import { encode } from "./msgpack.js";
import { Panel } from "./panel.js";
import { fromText } from "./values.js";

export function callPanel(node, monitor, visit) {
  const panel = new Panel(node, monitor, visit, ["handler", "options"]);
  const log = new Log(panel.find(".answers"));
  let opening = null;
  // One for each frame that has no outcome, oldest first.
  const stops = new Set();
  const interrupt = panel.control("interrupt");
  // Unlike `disabled`, this lets the button keep the focus when the answer ends.
  const showStops = () => interrupt.setAttribute("aria-disabled", !stops.size);
  on(interrupt, "click", () => [...stops][0]?.abort());
  showStops();

  function parse(name) {
    try {
      const value = fromText(panel.control(name).value || "null");
      encode(value); // throws for an int beyond 64 bits
      return value;
    } catch (error) {
      const fault = error instanceof SyntaxError ? "is not JSON" : "cannot be sent";
      throw new Error(`The ${name} field ${fault}: ${error.message}`);
    }
  }

  // Resolves once the session is open. If it cannot be, the card says why.
  const open = (options) => new Promise((resolve) => panel.run(async (signal) => {
    signal.addEventListener("abort", () => (opening = null));
    const settings = { options, onReopen: () => log.mark("Fresh start") };
    const [session] = await panel.open(signal, panel.control("handler").value, "console", settings);
    panel.finish = () => {
      session.close();
      panel.enter("finishing");
    };
    resolve(session);
    log.value("closed", await session.closed);
  }));

  on(panel.find("form"), "submit", async (event) => {
    event.preventDefault();
    // These are about to be disabled. The focus must not go to the stop button, where Enter would close.
    if (panel.idle.includes(document.activeElement)) panel.control("frame").focus();
    let frame;
    try {
      frame = parse("frame");
      opening ??= open(parse("options"));
    } catch (error) {
      return panel.problem(error.message);
    }
    panel.problem("");
    const session = await opening;
    const of = log.value("frame", frame, { className: "muted" });
    const stop = new AbortController();
    stops.add(stop);
    showStops();
    session.submit(frame, { stop: stop.signal, onPartial: (partial) => log.partial(of, partial) }).then(
      (result) => log.value("result", result, { of }),
      (error) => log.error(error, of),
    ).finally(() => {
      stops.delete(stop);
      showStops();
    });
  });

  panel.offer = (names) => {
    node.hidden = !names.length;
    setOptions(panel.control("handler"), names.map((name) => [name, name]));
  };
  return panel;
}

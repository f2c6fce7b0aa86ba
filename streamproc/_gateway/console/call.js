// The card for any other handler: frames typed as JSON share one stream, so its state shows in the results.

import { setOptions } from "./dom.js";
import { Log } from "./log.js";
import { Panel } from "./panel.js";

export function callPanel(node, monitor, visit) {
  const panel = new Panel(node, monitor, visit, ["handler", "options"]);
  const log = new Log(panel.find(".answers"));
  let opening = null;

  function parse(name) {
    try {
      return JSON.parse(panel.control(name).value || "null");
    } catch (error) {
      throw new Error(`The ${name} field is not JSON: ${error.message}`);
    }
  }

  // Resolves once the session is open. If it cannot be, the card says why.
  const open = (options) => new Promise((resolve) => panel.run(async (signal) => {
    const stop = panel.control("stop");
    signal.addEventListener("abort", () => (opening = null));
    stop.onclick = () => panel.abort();
    const settings = { options, onReopen: () => log.mark("Fresh start") };
    const [session] = await panel.open(signal, panel.control("handler").value, "console", settings);
    stop.onclick = () => {
      session.close();
      panel.enter("finishing");
      stop.onclick = () => panel.abort();
    };
    resolve(session);
    log.value("closed", await session.closed);
  }));

  panel.find("form").onsubmit = async (event) => {
    event.preventDefault();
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
    session.submit(frame, { onPartial: (partial) => log.partial(of, partial) }).then(
      (result) => log.value("result", result, { of }),
      (error) => log.error(error, of),
    );
  };

  panel.offer = (names) => {
    node.hidden = !names.length;
    setOptions(panel.control("handler"), names.map((name) => [name, name]));
  };
  return panel;
}

// The tracking card: sends a camera or a video file, and shows what is found in it.

import { element, figure, on, plural, setText } from "./dom.js";
import { Editor } from "./editor.js";
import { Panel, until } from "./panel.js";
import { playCamera, playFile } from "./players.js";
import { Stage } from "./stage.js";

export function trackingPanel(node, monitor, visit) {
  const panel = new Panel(node, monitor, visit, ["camera", "pick"]);
  const [picker, well, classes] = [panel.control("file"), panel.find(".stage"), panel.control("classes")];
  const stage = new Stage(panel.find("canvas"), visit);
  // The drawn shapes and the source (a file, or "camera") are kept from one stream to the next.
  let [places, source] = [null, null];
  const settings = { camera: "NAME", onChange: (options) => (places = options) };
  const editor = new Editor(panel.find(".places"), stage, settings);

  function start(chosen) {
    source = chosen;
    panel.run((signal) => track({ panel, stage, editor, getPlaces: () => places }, source, signal));
  }
  on(panel.control("camera"), "click", () => start("camera"));
  on(panel.control("pick"), "click", () => picker.click());
  on(panel.control("stop"), "click", () => {
    if (source === "camera") source = null; // only the camera's button may turn it on again
  });
  on(classes, "keydown", (event) => event.key === "Enter" && source && start(source));
  on(picker, "change", () => {
    if (picker.files.length) start(picker.files[0]);
    picker.value = "";
  });
  on(well, "dragover", (event) => event.preventDefault());
  on(well, "drop", (event) => {
    event.preventDefault();
    if (event.dataTransfer.files.length) start(event.dataTransfer.files[0]);
  });
  return panel;
}

async function track({ panel, stage, editor, getPlaces }, source, signal) {
  const [video, facts, isCamera] = [panel.find("video"), panel.find(".facts"), source === "camera"];
  until(signal, () => {
    stage.clear();
    editor.update({});
    facts.replaceChildren();
  });
  const player = await (isCamera ? playCamera(video, signal) : playFile(video, signal, source));
  const classes = panel.control("classes").value.split(",").map((name) => name.trim()).filter(Boolean);
  // The lines and zones that the session is known to have.
  let placed = null;
  const [session, id] = await panel.open(signal, "tracking", isCamera ? "camera" : "video", {
    mode: isCamera ? "live" : "lossless",
    options: classes.length ? { classes } : {},
    onReopen() {
      placed = null;
      stage.clear(); // a new session counts its IDs from the start
    },
  }).catch((error) => {
    if (error.code === "bad_options") error.message += ". Change the classes and press Enter.";
    throw error;
  });
  const figures = element("span", "figures");
  facts.replaceChildren(element("span", "chip", id), figures);

  /** Resolves to the result, or to null if there is none to show. */
  async function submit(image, time) {
    const [places, sentAt] = [getPlaces(), performance.now()];
    try {
      const result = await session.submit({ image, time, ...(places !== placed && places) });
      if (signal.aborted) return null;
      placed = places;
      editor.update(result);
      panel.problem("");
      const roundTrip = `${figure(performance.now() - sentAt)} ms round trip`;
      setText(figures, `${plural(result.tracks.length, "track")} · ${roundTrip}`);
      return result;
    } catch (error) {
      if (!signal.aborted) panel.frameFailed(error);
      return null;
    }
  }
  await Promise.race([session.closed, player.send(session, submit, stage)]);
}

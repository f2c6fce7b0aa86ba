// Building the page. Text only ever goes in as text nodes.

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

/** Leaves unchanged text alone, so that it stays selected and a screen reader does not repeat it. */
export function setText(node, text) {
  if (node.textContent !== String(text)) node.textContent = text;
}

/** `tone` is "good", "warn", "bad" or "". */
export function setState(node, { text, tone }) {
  setText(node, text);
  node.dataset.tone = tone;
}

/** Use this and never a property such as `onclick`, whose handler cancels the event by returning false. */
export function on(node, type, listener, settings) {
  node.addEventListener(type, listener, settings);
  return node;
}

/** A click may put another button under the pointer, which a double click must not go on to press. */
export function guardDoubleClicks() {
  let first = null;
  on(document, "click", (event) => {
    if (event.detail < 2) first = event.target;
    else if (event.target !== first && event.target.matches("button")) {
      event.stopPropagation();
      event.preventDefault();
    }
  }, { capture: true });
}

/** Keeps one child of `parent` for each key, in order. `make(key)` gives a view with a `node`. */
export function keepViews(parent, views, keys, make) {
  const wanted = new Set(keys);
  for (const [key, view] of views) {
    if (!wanted.has(key) && views.delete(key)) view.node.remove();
  }
  let place = parent.firstChild;
  for (const key of wanted) {
    if (!views.has(key)) views.set(key, make(key));
    // Only what is out of place is moved, since a move takes the focus away.
    const { node } = views.get(key);
    if (node === place) place = place.nextSibling;
    else parent.insertBefore(node, place);
  }
}

/** Gives the `select` these `[value, text]` options, unless it has them. */
export function setOptions(select, options) {
  if (options.map(([value]) => value).join() === [...select.options].map(({ value }) => value).join()) return;
  const chosen = select.value;
  select.replaceChildren(...options.map(([value, text]) => new Option(text, value, false, value === chosen)));
}

export function button(name, press, className = "") {
  return on(Object.assign(element("button", className, name), { type: "button" }), "click", press);
}

/** A button that puts `getText()` on the clipboard. */
export function copyButton(name, getText) {
  const node = button(name, () => {
    // Unlike navigator.clipboard, this also works on a page that is not served over HTTPS.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", getText());
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    setText(node, document.execCommand("copy") ? "Copied" : "Not allowed");
    document.removeEventListener("copy", fill);
    setTimeout(() => setText(node, name), 1500);
  });
  return node;
}

/** Saves text or a Blob, and returns the file's name. `name` may be any text, such as a stream's ID. */
export function download(name, suffix, content) {
  // What is left needs no quotes in a shell, is no flag or hidden file, and fits any file system's limit.
  const stem = [...name.replace(/[^\p{L}\p{N}_.-]|^[.-]/gu, "_")].slice(0, 60).join("");
  const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  Object.assign(element("a"), { href, download: `${stem}.${suffix}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
  return `${stem}.${suffix}`;
}

export const sum = (values) => values.reduce((total, value) => total + value, 0);

export const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export function figure(value) {
  if (value === null) return "–";
  return value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
}

export function duration(seconds) {
  if (seconds === null) return "–";
  if (seconds < 0.001) return `${Number((seconds * 1000).toFixed(2))} ms`;
  return seconds < 1 ? `${figure(seconds * 1000)} ms` : `${figure(seconds)} s`;
}

/** A longer time, in whole units. */
export function age(seconds) {
  const units = [["days", 86_400], ["h", 3600], ["min", 60]];
  const [name, length] = units.find(([, each]) => seconds >= 2 * each) ?? ["s", 1];
  return `${Math.floor(seconds / length)} ${name}`;
}

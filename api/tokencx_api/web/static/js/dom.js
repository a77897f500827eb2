// Elements are built from nodes and text, never from markup, so a name stays a name.

/** h("button.primary", {onclick, "aria-label": "…"}, "text", child). False and null are left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  if (classes.length) element.classList.add(...classes);
  if (tag === "button") element.type = "button";
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style")
      for (const entry of Object.entries(value)) element.style.setProperty(...entry);
    else if (name.startsWith("aria-") || shown(value)) element.setAttribute(name, value);
  }
  element.append(...rest.flat(Infinity).filter(shown));
  return element;
}

const shown = (value) => value !== null && value !== undefined && value !== false;

/** Replace an element's children. The keyboard's focus moves to the new one of the same `data-key`. */
export function fill(element, ...children) {
  const key = element.contains(document.activeElement) && document.activeElement.dataset.key;
  element.replaceChildren(...children.flat(Infinity).filter(shown));
  if (key) element.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
}

export const field = (label, control) => h("label.field", h("span", label), control);

/** choices: [value, text] pairs. */
export function select(choices, chosen, attributes = {}) {
  const options = choices.map(([value, text]) =>
    h("option", { value, selected: String(value) === String(chosen) }, text),
  );
  return h("select", attributes, options);
}

export function form(selector, submit, ...children) {
  const onsubmit = (event) => {
    event.preventDefault();
    submit(Object.fromEntries(new FormData(event.target)));
  };
  return h(selector, { onsubmit }, ...children);
}

/** The server's messages put commands between backticks. */
const words = (text) => text.split("`").map((part, at) => (at % 2 ? h("code", part) : part));
export const quiet = (text) => h("p.quiet", words(text));
export const note = (text) => h("p.note", words(text));
export const warning = (text) => h("p.note.warning", words(text));
export const failure = (text) => h("p.note.failure", { role: "alert" }, words(text));

export const section = (title, ...children) =>
  h("section.card.stack", { "aria-label": title }, h("h2", title), ...children);

export const bullets = (sentences) =>
  h(
    "ul",
    sentences.map((sentence) => h("li", sentence.replaceAll(" %", "\u00a0%"))),
  );

/** A folded part of the page, which `draw` fills when it is first opened. */
export function unfolding(summary, draw) {
  const place = h("div.stack");
  const ontoggle = () => place.hasChildNodes() || fill(place, draw());
  return h("details", { ontoggle }, h("summary", summary), place);
}

export function bar(fraction, colour = "var(--accent)") {
  return h("span.bar", { style: { "--part": fraction, "--colour": colour } });
}

export function table(headings, rows) {
  const head = h(
    "tr",
    headings.map((text) => h("th", { scope: "col" }, text)),
  );
  const body = rows.map(([first, ...cells]) =>
    h(
      "tr",
      h("th", { scope: "row" }, first),
      cells.map((cell) => h("td", cell)),
    ),
  );
  return h("div.scrolls", { tabindex: 0 }, h("table", h("thead", head), h("tbody", body)));
}

/** It takes a step in the history, so that Back closes it and does nothing else. */
export function openDialog(title, ...children) {
  const close = () => dialog.close();
  const onclose = () => {
    removeEventListener("popstate", close);
    dialog.remove();
    if (history.state === "dialog") history.back();
  };
  const dialog = h(
    "dialog",
    { "aria-label": title, onclose },
    h("div.row.spread", h("h2", title), h("button", { onclick: close }, "Close")),
    ...children,
  );
  history.pushState("dialog", "");
  addEventListener("popstate", close);
  document.body.append(dialog);
  dialog.showModal();
}

/** Wraps work so that each call cancels the one before, and a failure is shown in `place`. */
export function latest(place, work) {
  let controller;
  async function run(...given) {
    controller?.abort();
    controller = new AbortController();
    const { signal } = controller;
    place.ariaBusy = "true";
    try {
      await work(signal, ...given);
    } catch (error) {
      // The form for the key answers a refused one.
      if (!signal.aborted) fill(place, error.code !== "unauthorized" && failure(error.message));
    }
    if (!signal.aborted) place.ariaBusy = "false";
  }
  run.cancel = () => {
    controller?.abort();
    place.ariaBusy = "false";
  };
  return run;
}

/** As `latest`, for work that must not be done twice: a call is dropped while one runs. */
export function once(place, work) {
  const run = latest(place, work);
  return (...given) => place.ariaBusy !== "true" && run(...given);
}

/** A button that starts something. The second click of a double click does nothing. */
export function starter(selector, attributes, ...children) {
  const onclick = (event) => (event.detail > 1 ? event.preventDefault() : attributes.onclick?.());
  return h(selector, { ...attributes, onclick }, ...children);
}

export function save(content, name) {
  const href = URL.createObjectURL(content);
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** As in the reports, a half is rounded up and a space stands before the sign. */
export const percent = (fraction, digits = 0) => `${(100 * fraction).toFixed(digits)}\u00a0%`;
export const count = (number, one, many = `${one}s`) =>
  `${number.toLocaleString("en")} ${number === 1 ? one : many}`;
export const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, 1000 * seconds));

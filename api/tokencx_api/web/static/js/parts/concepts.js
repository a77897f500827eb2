// Choosing among a model's saved concepts, and showing a long list a few at a time.

import { h } from "../dom.js";
import { state } from "../state.js";

/** The chosen names that the model still has. */
export const stillSaved = (names = [], { saved } = state) =>
  names.filter((chosen) => saved.some(({ name }) => name === chosen));

export function savedChooser(chosen, onChange, { saved } = state) {
  if (!saved.length) return null;
  const boxes = saved.map(({ name }) =>
    h("input", {
      type: "checkbox",
      value: name,
      checked: chosen.includes(name),
      "data-key": `saved ${name}`,
      onchange: () => onChange(boxes.filter((box) => box.checked).map((box) => box.value)),
    }),
  );
  const option = ({ name, verdict }, at) =>
    h("label.row", { title: verdict }, boxes[at], h("bdi", name));
  return h("fieldset.row.saved", h("legend", "Saved concepts"), saved.map(option));
}

/** Draws the `first` items into `place`, and gives the button that draws `size` more. */
export function paged(place, items, draw, size, words, first = size) {
  let shown = 0;
  const more = h("button", { onclick: () => extend(size) }, words);
  function extend(number) {
    place.append(...items.slice(shown, shown + number).map((item) => draw(item)));
    shown += number;
    more.hidden = shown >= items.length;
  }
  extend(first);
  return more;
}

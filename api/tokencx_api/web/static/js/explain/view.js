// Explain: one photo, in one panel or in two side by side.

import { fill, h } from "../dom.js";
import { opacitySlider, scaleLegend } from "../parts/maps.js";
import { state } from "../state.js";
import { createPanel } from "./panel.js";
import { photoPicker } from "./photos.js";

export function explainView() {
  const panels = [createPanel("Explanation")];
  const [element, sides, title] = [
    h("div.stack.explain.empty"),
    h("div.sides", panels[0].element),
    h("bdi.file"),
  ];
  let photo;
  let edition = state.edition;

  function compare(event) {
    if (event.target.checked) {
      panels.push(createPanel("Comparison", panels[0].alternative()));
      panels[1].explain(photo);
    } else {
      panels.pop().stop();
    }
    fill(
      sides,
      panels.map((panel) => panel.element),
    );
  }

  const picker = photoPicker((chosen) => {
    photo = chosen;
    element.classList.toggle("empty", !photo);
    fill(title, photo?.file.name);
    for (const panel of panels) {
      if (photo) panel.explain(photo, panels.length > 1);
      else panel.stop();
    }
  });
  const toggle = h(
    "label.row",
    h("input", { type: "checkbox", onchange: compare }),
    "Compare side by side",
  );
  element.append(
    picker,
    h("div.row.toolbar", title, toggle, opacitySlider(element), scaleLegend()),
    sides,
  );

  function show() {
    if (photo && edition !== state.edition) for (const panel of panels) panel.explain(photo);
    edition = state.edition;
  }
  return { element, show };
}

// Explain: one photo, in one panel or in two side by side.

import { fill, h } from "../dom.js";
import { opacitySlider } from "../parts/layers.js";
import { state } from "../state.js";
import { createPanel } from "./panel.js";
import { photoPicker } from "./photos.js";

export function explainView() {
  const panels = [createPanel("Explanation", {}, refresh)];
  const [element, sides, title, waiting] = [
    h("div.stack.explain.empty"),
    h("div.sides", panels[0].element),
    h("bdi.file"),
    h("div.awaited"),
  ];
  const toggle = h("input", {
    type: "checkbox",
    onchange: () => compare(toggle.checked && panels[0].alternative()),
  });
  let photo;
  let edition = state.edition;

  /** Opens the second panel with this choice, or with none closes it. */
  function compare(choice) {
    if (panels.length > 1) panels.pop().stop();
    if (choice) panels.push(createPanel("Comparison", choice, refresh, true));
    if (choice && photo) panels[1].explain(photo);
    toggle.checked = Boolean(choice);
    fill(
      sides,
      panels.map((panel) => panel.element),
    );
  }

  /** Explains the photo again if the answers have gone stale, as they do after a renaming. */
  function refresh() {
    if (photo && edition !== state.edition) for (const panel of panels) panel.explain(photo);
    edition = state.edition;
  }

  const picker = photoPicker((chosen) => {
    photo = chosen;
    element.classList.toggle("empty", !photo);
    fill(title, photo?.file.name);
    fill(waiting);
    for (const panel of panels) {
      if (photo) panel.explain(photo, panels.length > 1);
      else panel.stop();
    }
  });
  element.append(
    waiting,
    picker,
    h(
      "div.row.toolbar",
      title,
      h("label.row", toggle, "Compare side by side"),
      opacitySlider(element),
    ),
    sides,
  );

  /** `query.compare` names a second model, to stand beside the chosen one. */
  function show(query) {
    refresh();
    if (query.compare) compare({ model: query.compare });
    const words = `Choose a photo to see ${state.model} and ${query.compare} side by side.`;
    fill(waiting, Boolean(query.compare) && !photo && h("p.note", words));
  }
  return { element, show };
}

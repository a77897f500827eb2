// The coloured layers over a photo. The server draws them, so they are those of the PNG sheet.

import { h } from "../dom.js";
import { picture } from "./pictures.js";

/** A layer of the answer's first explanation. `query` holds `show`, `index` and `side`. */
export function layerOf(answer, query) {
  const layer = picture("web/layer", "", { request: { query, json: answer, isSafe: true } });
  layer.className = "layer";
  return layer;
}

/** A photo in a frame of its own proportions, with a layer that covers all of it. */
export function overlay(image, layer) {
  const frame = h("span.overlay", image, layer);
  image.addEventListener("load", () =>
    frame.style.setProperty("--ratio", image.naturalWidth / image.naturalHeight),
  );
  return frame;
}

/** Puts another layer on a frame. The old one stays until the new one has come. */
export function replaceLayer(frame, layer) {
  const older = [...frame.querySelectorAll(".layer")];
  layer.addEventListener("load", () => {
    for (const each of older) each.remove();
  });
  frame.append(layer);
}

export const isCropped = ({ image, view: [x0, y0, x1, y1] }) =>
  x1 - x0 < image.width || y1 - y0 < image.height;

/** Sets the opacity of every layer inside `scope`. */
export function opacitySlider(scope) {
  const oninput = (event) => scope.style.setProperty("--opacity", event.target.value / 100);
  return h(
    "label.row",
    "Opacity",
    h("input", { type: "range", min: 0, max: 100, step: 5, value: 100, oninput }),
  );
}

// Layers over a photo. A map's grid covers the model's view, so its canvas is stretched.

import { h, percent } from "../dom.js";

export const scaleLegend = () => h("span.row.quiet", "weak", h("span.scale"), "strong");

export const isCropped = ({ image, view: [x0, y0, x1, y1] }) =>
  x1 - x0 < image.width || y1 - y0 < image.height;

/** Puts a layer on the part of the photo that the model saw. The rest turns pale. */
export function inView(answer, layer) {
  if (!answer.view || !isCropped(answer)) return layer; // jobs outlive an upgrade
  const [{ width, height }, [x0, y0, x1, y1]] = [answer.image, answer.view];
  const edges = [y0 / height, 1 - x1 / width, 1 - y1 / height, x0 / width];
  return h(
    "span.seen",
    { style: { inset: edges.map((part) => percent(part, 3)).join(" ") } },
    layer,
  );
}

export function overlay(image, layer) {
  const frame = h("span.overlay", image, layer);
  image.addEventListener("load", () =>
    frame.style.setProperty("--ratio", image.naturalWidth / image.naturalHeight),
  );
  return frame;
}

/** Sets the opacity of every map inside `scope`. */
export function opacitySlider(scope) {
  const oninput = (event) => scope.style.setProperty("--opacity", event.target.value / 100);
  return h(
    "label.row",
    "Opacity",
    h("input", { type: "range", min: 0, max: 100, step: 5, value: 75, oninput }),
  );
}

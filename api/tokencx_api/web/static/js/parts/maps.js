// Maps laid over a photo. A map's grid covers the model's view, so its canvas is stretched.

import { h, percent } from "../dom.js";

// Inferno (van der Walt and Smith): its lightness rises throughout, for any colour vision.
const SCALE = [
  [0, 0, 4],
  [33, 12, 74],
  [87, 16, 110],
  [138, 34, 106],
  [188, 55, 84],
  [228, 90, 49],
  [249, 142, 9],
  [249, 203, 53],
  [252, 255, 164],
];
// Okabe and Ito's colours, which stay apart for colour-blind readers.
const CONCEPTS = [
  "#e69f00",
  "#56b4e9",
  "#009e73",
  "#cc79a7",
  "#f0e442",
  "#0072b2",
  "#d55e00",
  "#999999",
];
const SIDE = 224;
const FAINT = 0.1; // of the strongest patch; below it a patch gets no concept

export const conceptColour = (id) => CONCEPTS[id % CONCEPTS.length] ?? "var(--accent)";
export const conceptName = ({ id, name }) => name ?? `Concept ${id}`;

/** A concept's number in its colour, and its name. Colour alone never tells concepts apart.
 *  A saved concept has no number. */
export function conceptLabel(concept) {
  if (concept.id === undefined)
    return h("span.concept-label", h("bdi", concept.name), h("span.tag", "saved"));
  const badge = h(
    "span.badge",
    { style: { "--colour": conceptColour(concept.id) }, "aria-hidden": true },
    concept.id,
  );
  return h("span.concept-label", badge, h("bdi", conceptName(concept)));
}

export function scaleLegend() {
  const stops = SCALE.map((colour) => `rgb(${colour})`);
  return h(
    "span.row.quiet",
    "weak",
    h("span.scale", { style: { background: `linear-gradient(to right, ${stops})` } }),
    "strong",
  );
}

const mix = (from, to, part) => from + (to - from) * part;

/** The two entries around a position, and how far it lies between them. */
function between(entries, position) {
  const at = Math.min(Math.max(position, 0), entries.length - 1);
  return [entries[Math.floor(at)], entries[Math.ceil(at)], at % 1];
}

/** Upsampled bilinearly from the patches' centres, as in the PNG sheet. */
export function heatLayer(map) {
  const canvas = h("canvas.layer", { width: SIDE, height: SIDE });
  const pixels = new ImageData(SIDE, SIDE);
  const around = (entries, pixel) =>
    between(entries, ((pixel + 0.5) * entries.length) / SIDE - 0.5);
  for (let y = 0; y < SIDE; y++) {
    const [above, below, down] = around(map, y);
    const row = above.map((value, column) => mix(value, below[column], down));
    for (let x = 0; x < SIDE; x++) {
      const value = mix(...around(row, x));
      const [low, high, part] = between(SCALE, value * (SCALE.length - 1));
      const at = 4 * (y * SIDE + x);
      for (let channel = 0; channel < 3; channel++)
        pixels.data[at + channel] = mix(low[channel], high[channel], part);
      pixels.data[at + 3] = mix(128, 255, value); // the photo shows through where the map is weak
    }
  }
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  return canvas;
}

/** Each patch's most active concept, or null. Heatmaps are roots, but for PLACE and `parts`. */
export function strongestConcepts(concepts, bank) {
  const power = bank?.kind === "place" || bank?.recipe === "parts" ? 1 : 2;
  const floor = FAINT * Math.max(...concepts.map(({ score }) => score));
  return concepts[0].heatmap.map((cells, row) =>
    cells.map((_, column) => {
      const active = concepts.map(({ score, heatmap }) => score * heatmap[row][column] ** power);
      const most = Math.max(...active);
      return most > floor ? concepts[active.indexOf(most)].id : null;
    }),
  );
}

export function patchLayer(ids) {
  const cell = (id) =>
    id === null ? h("span") : h("span", { style: { background: conceptColour(id) } }, id);
  const style = { "--rows": ids.length, "--columns": ids[0].length };
  return h("span.layer.patches", { style, "aria-hidden": true }, ids.flat().map(cell));
}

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

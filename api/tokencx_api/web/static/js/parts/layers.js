// Maps as canvases. They dim what is weak and outline what is strong, so the photo keeps its colours.

import { h } from "../dom.js";
import { badge, conceptColour } from "./names.js";

const SIDE = 336;
const LINE = 3; // an outline's width, in the canvas's pixels
const OUTLINED = 0.35; // of a map's highest value
const FAINT = 0.1; // of the strongest patch; below it a place gets no concept
const DIMMED = 0.8; // where a map is 0
const TINT = 56; // of 255, inside a concept's region
const LINEAR = ["parts", "smooth_parts"]; // the other recipes' heatmaps are roots

/** Bilinear from the patches' centres, as in the PNG sheet: SIDE x SIDE values, row by row. */
function upsample(map) {
  const steps = (cells) =>
    Array.from({ length: SIDE }, (_, pixel) => {
      const at = Math.min(Math.max(((pixel + 0.5) * cells) / SIDE - 0.5, 0), cells - 1);
      return { low: Math.floor(at), high: Math.ceil(at), part: at % 1 };
    });
  const mix = (values, { low, high, part }) => values[low] + (values[high] - values[low]) * part;
  const [across, values] = [steps(map[0].length), new Float32Array(SIDE * SIDE)];
  const columns = map[0].map((_, column) => map.map((row) => row[column]));
  for (const [y, down] of steps(map.length).entries()) {
    const row = columns.map((column) => mix(column, down));
    for (let x = 0; x < SIDE; x++) values[y * SIDE + x] = mix(row, across[x]);
  }
  return values;
}

const channels = (colour) => [1, 3, 5].map((at) => Number.parseInt(colour.slice(at, at + 2), 16));

/** `owners`: each pixel's place in `colours`, or -1. `veil` darkens a pixel, from 0 to 1. */
function paint(owners, colours, veil, tint) {
  const [canvas, pixels] = [
    h("canvas.layer", { width: SIDE, height: SIDE }),
    new ImageData(SIDE, SIDE),
  ];
  const palette = colours.map(channels);
  for (let at = 0; at < owners.length; at++) {
    const [own, x] = [owners[at], at % SIDE];
    const isEdge =
      own >= 0 &&
      ((owners[at - LINE * SIDE] ?? own) !== own ||
        (owners[at + LINE * SIDE] ?? own) !== own ||
        (x >= LINE && owners[at - LINE] !== own) ||
        (x < SIDE - LINE && owners[at + LINE] !== own));
    const isColoured = isEdge || (own >= 0 && tint > 0);
    if (isColoured) pixels.data.set(palette[own], 4 * at);
    pixels.data[4 * at + 3] = isEdge ? 255 : isColoured ? tint : 255 * veil(at);
  }
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  return canvas;
}

/** One map, outlined in the colour of the concept `id`, or in white. */
export function heatLayer(map, id) {
  const values = upsample(map);
  const owners = Int8Array.from(values, (value) => (value >= OUTLINED ? 0 : -1));
  return paint(owners, [conceptColour(id)], (at) => DIMMED * (1 - values[at]) ** 2, 0);
}

/** The region in which each concept is the most active, with its number where it is strongest. */
export function partsLayer(concepts, bank) {
  const power = bank?.kind === "place" || LINEAR.includes(bank?.recipe) ? 1 : 2;
  const present = concepts.filter(({ score }) => score > 0);
  const owners = new Int16Array(SIDE * SIDE).fill(-1);
  const most = new Float32Array(SIDE * SIDE).fill(FAINT * (present[0]?.score ?? 0));
  for (const [place, { score, heatmap }] of present.entries()) {
    const active = upsample(heatmap.map((row) => row.map((value) => score * value ** power)));
    for (let at = 0; at < active.length; at++) {
      if (active[at] <= most[at]) continue;
      most[at] = active[at];
      owners[at] = place;
    }
  }
  const peaks = new Map();
  owners.forEach((own, at) => {
    if (own >= 0 && !(most[at] <= most[peaks.get(own)])) peaks.set(own, at);
  });
  const pin = ([place, at]) => {
    const style = { "--x": (at % SIDE) / SIDE, "--y": Math.floor(at / SIDE) / SIDE };
    return h("span.pin", { style }, badge(present[place].id));
  };
  const colours = present.map(({ id }) => conceptColour(id));
  return {
    layer: h(
      "span.parts",
      paint(owners, colours, () => DIMMED ** 2, TINT),
      [...peaks].map(pin),
    ),
    ids: [...peaks.keys()].map((place) => present[place].id),
  };
}

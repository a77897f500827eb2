// The options of the labeling formats, and the regions that they give, before the download.

import { json } from "../api.js";
import { count, field, fill, h, latest, pause, quiet, select } from "../dom.js";
import { overlay } from "../parts/layers.js";
import { className, conceptColour } from "../parts/names.js";
import { EVERY_CLASS } from "../state.js";

const SIDE = 720; // of the canvas, at most
const OBJECT_COLOUR = "#00e5ff";
const KINDS = [
  ["object", "One for the class"],
  ["concepts", "One for each concept"],
];
const SHAPES = [
  ["mask", "Mask"],
  ["polygon", "Polygon"],
  ["box", "Box"],
];
const REFINEMENTS = [
  ["edges", "The photo's edges"],
  ["sam", "Segment Anything"],
  ["none", "The map alone"],
];
const OUTLINES = {
  mask: ({ path }) => path,
  polygon: ({ polygons }) => polygons.map((points) => `M${points.join("L")}Z`).join(""),
  box: ({ box: [x0, y0, x1, y1] }) => `M${x0},${y0}H${x1}V${y1}H${x0}Z`,
};

function regionsLayer(regions, shape, { width, height }) {
  const scale = SIDE / Math.max(width, height);
  const size = { width: Math.ceil(width * scale), height: Math.ceil(height * scale) };
  const canvas = h("canvas.layer", size);
  const pen = canvas.getContext("2d");
  pen.scale(size.width / width, size.height / height);
  pen.lineWidth = 3 / scale;
  pen.lineJoin = "round";
  for (const region of regions) {
    const path = new Path2D(OUTLINES[shape](region));
    pen.strokeStyle = region.concept === null ? OBJECT_COLOUR : conceptColour(region.concept);
    pen.fillStyle = `${pen.strokeStyle}55`;
    pen.fill(path, "evenodd");
    pen.stroke(path);
  }
  return canvas;
}

function caption({ regions, left_out }, shape, { explanations: [explanation] }) {
  const absence = `The label “${className(explanation)}” says that nothing is there, so it gets no region.`;
  if (!regions.length) return left_out.length ? absence : "No region is left. Lower the threshold.";
  const polygons = count(regions.flatMap((region) => region.polygons).length, "polygon");
  const pieces = shape === "polygon" ? ` in ${polygons}` : "";
  return `${count(regions.length, "region")}${pieces}, as in the download.`;
}

/** It keeps its choices, and tells `onChange` of each new one. */
export function regionChooser(onChange) {
  const kind = select(KINDS, "object", { onchange: startOver });
  const shape = select(SHAPES, "mask", { onchange: changed });
  const refine = select(REFINEMENTS, "edges", { onchange: startOver });
  const slider = h("input", { type: "range", min: 0.01, max: 1, step: 0.01, oninput: slide });
  const [kindField, shown, figure] = [field("Regions", kind), h("span.number"), h("div.stack")];
  const insist = h("input", { type: "checkbox", onchange: changed });
  const insistField = h("label.row", { hidden: true }, insist, "Draw this class all the same");
  const refined = new Map(); // the answer with each refinement, which takes the model
  let threshold; // undefined: the server's, which differs with the kind and the refinement
  let aimed;

  function changed() {
    onChange();
    draw();
  }

  function startOver() {
    threshold = undefined;
    changed();
  }

  function slide() {
    threshold = slider.valueAsNumber;
    fill(shown, threshold.toFixed(2));
    changed();
  }

  function options() {
    const only = aimed.answer.explanations[0].class_id === EVERY_CLASS ? "concepts" : "object";
    const regions = kindField.hidden ? only : kind.value;
    // The user chose this class and sees its regions first, so its probability sets no limit. A
    // label that says that nothing is there, such as "normal", gets regions only on demand.
    const [{ class_id, label, distinct_label }] = aimed.answer.explanations;
    const classes = insist.checked ? (distinct_label ? class_id : label) : undefined;
    const drawing = { regions, shape: shape.value, refine: refine.value, threshold };
    return { ...drawing, classes, min_probability: 0 };
  }

  const draw = latest(figure, async (signal) => {
    const { photo, query, answer } = aimed;
    const { shape, ...asked } = options();
    await pause(0.05); // a slider that is still moving asks nothing
    signal.throwIfAborted();
    if (asked.refine !== "none" && !refined.has(asked.refine)) {
      fill(figure, quiet("Finding the outline…"));
      const given = { query: { ...query, refine: asked.refine }, file: photo.file, signal };
      refined.set(asked.refine, await json("explain", given));
    }
    const source = refined.get(asked.refine) ?? answer;
    const found = await json("web/regions", { query: asked, json: source, isSafe: true, signal });
    slider.value = found.threshold;
    fill(shown, found.threshold.toFixed(2));
    const image = figure.querySelector("img") ?? h("img", { src: photo.preview, alt: "Regions" });
    const frame = image.parentElement ?? overlay(image);
    fill(frame, image, regionsLayer(found.regions, shape, answer.image));
    insistField.hidden = !found.left_out.length && !insist.checked;
    const words = caption(found, shape, answer);
    fill(figure, frame, h("p.quiet.cropped", { role: "status" }, words));
  });

  /** `isOpen`: whether the regions are in view. Otherwise they cost nothing. */
  function aim(next, isOpen) {
    if (next !== aimed) {
      refined.clear();
      insist.checked = false;
      fill(figure);
    }
    aimed = next;
    const [{ class_id, concepts }] = aimed.answer.explanations;
    kindField.hidden = class_id === EVERY_CLASS || !concepts.length;
    element.hidden = !isOpen;
    if (isOpen) draw();
    else draw.cancel();
  }

  const element = h(
    "div.figures.regions",
    h(
      "div.stack",
      kindField,
      field("Shape", shape),
      field("Outline follows", refine),
      field("Threshold", h("span.row", slider, shown)),
      insistField,
    ),
    figure,
  );
  return { element, aim, options };
}

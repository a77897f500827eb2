// How the model did on one set of an audit's photos.

import { count, h, percent, quiet, table } from "../dom.js";
import { auditedTiles } from "./photos.js";

export const written = ({ value, count, photos, interval: [low, high] }) => [
  h("strong", percent(value)),
  h("span.quiet.wraps", ` ${count} of ${photos}, ${percent(low)} to ${percent(high)}`),
];

export function accuracyOf(job, { accuracy, classes, confusion, photos }, { suspects }) {
  if (!accuracy) {
    return [
      quiet("No photo has a label, so no error is known. Put the photos in class folders."),
      auditedTiles(job, photos),
    ];
  }
  const takenFor = new Map(classes.map(({ label }) => [label, []]));
  for (const cell of confusion.toSorted((a, b) => b.photos - a.photos))
    if (cell.label !== cell.predicted)
      takenFor.get(cell.label)?.push(`${cell.predicted} (${cell.photos})`);
  const row = ({ label, accuracy }) => [
    h("bdi", label),
    written(accuracy),
    h("bdi.wraps", takenFor.get(label).join(", ")),
  ];
  const worstFirst = classes.toSorted((a, b) => a.accuracy.value - b.accuracy.value);
  const errors = photos.filter(({ correct }) => correct === false);
  return [
    h("p", written(accuracy)),
    quiet("Each range is a 95% interval."),
    table(["Class", "Accuracy", "Taken for"], worstFirst.map(row)),
    errors.length > 0 && [
      h("h3", count(errors.length, "error"), h("span.quiet", " The most confident come first.")),
      errors.some(({ pulled_by }) => pulled_by.some(({ name }) => name)) &&
        quiet("A concept's name is model-labelled, unless you gave it."),
      auditedTiles(job, errors, suspects),
    ],
  ];
}

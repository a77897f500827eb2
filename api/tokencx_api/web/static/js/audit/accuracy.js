// How the model did on an audit's photos: overall, by each metadata column, and by class.

import { count, h, percent, quiet, table, unfolding } from "../dom.js";
import { accuracyChart, written } from "./chart.js";
import { auditedTiles } from "./photos.js";

export function overallAccuracy(audit) {
  const sets = [audit, audit.against].filter((set) => set?.accuracy);
  if (!sets.length) return null;
  return [sets.map(accuracyInWords), audit.columns.map(byColumn)];
}

function accuracyInWords({ source, accuracy, cross_fitted_accuracy: fitted, binary, photos }) {
  const judged = photos.filter(({ correct }) => correct !== null).length;
  const which = accuracy.photos < judged ? "held-out photos" : "photos";
  return [
    h("p", `On the ${which} of ${source}, the model is right on `, written(accuracy), "."),
    fitted &&
      h(
        "p",
        "On its training photos, the cross-validated accuracy is ",
        written(fitted),
        ". For that figure, the last layer was refitted in each fold.",
      ),
    binary &&
      h(
        "p",
        `With “${binary.positive}” as the positive class, the `,
        binary.is_cross_fitted && "cross-validated ",
        ["sensitivity is ", written(binary.sensitivity)],
        [", the specificity ", written(binary.specificity)],
        [", and the AUC ", h("strong", binary.auc.toFixed(2)), "."],
      ),
  ];
}

function byColumn({ name, groups, worst }, at) {
  const lowest =
    worst &&
    `: the worst group is ${worst.label} with “${worst.group}”, at ${percent(worst.accuracy.value)}`;
  const details = unfolding(`By the column “${name}”${lowest ?? ""}`, () => accuracyChart(groups));
  details.open = at === 0;
  return details;
}

/** The accuracy of each class of one set, and its errors. */
export function errorsOf(job, set, audit) {
  const { accuracy, splits, classes, confusion, photos } = set;
  if (!accuracy) {
    return [
      quiet("No photo has a label, so no error is known. Put the photos in class folders."),
      unfolding(`All photos (${photos.length})`, () => auditedTiles(job, photos)),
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
  const tiles = () => [
    errors.some(({ pulled_by }) => pulled_by.some(({ name }) => name)) &&
      quiet("A name in brackets is model-labelled, unless you gave it."),
    auditedTiles(job, errors, audit),
  ];
  return [
    splits.map(({ split, accuracy }) =>
      h("p", `On the split “${split}”, the model is right on `, written(accuracy), "."),
    ),
    table(["True class", "Right", "Taken for"], worstFirst.map(row)),
    set.cross_fitted_accuracy &&
      quiet("These are the model's own predictions, and not the cross-validated ones."),
    errors.length > 0 &&
      unfolding(`${count(errors.length, "error")}, the most confident first`, tiles),
  ];
}

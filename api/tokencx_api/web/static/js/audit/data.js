// An audit's checks of the data: leaks between splits, near-duplicates and doubtful labels.

import { count, h, quiet, unfolding } from "../dom.js";
import { paged } from "../parts/concepts.js";
import { examplePictures, photosByPath } from "./photos.js";

const LEAKS = 10; // at first, and with each click

export function dataChecks(job, audit) {
  return [leaks(audit), duplicates(job, audit), doubtfulLabels(job, audit)];
}

function leaks({ data, split_by }) {
  if (!data.leaks.length) return null;
  function item({ value, splits, photos }) {
    const what = value ? `“${value}” of the column “${split_by}” is` : "Near-duplicates are";
    const more = photos.length > 4 ? `, and ${photos.length - 4} more` : "";
    const paths = h("bdi.quiet", photos.slice(0, 4).join(", ") + more);
    return h("li", `${what} in ${splits.join(" and ")}: `, paths);
  }
  const list = h("ul");
  return [
    h("h3", `Leaks between splits: ${data.leaks.length}`),
    list,
    paged(list, data.leaks, item, LEAKS, "Show more leaks"),
  ];
}

function duplicates(job, audit) {
  const { near_duplicates: groups, duplicate_examples } = audit.data;
  if (!groups.length) return h("p", "No near-duplicates were found.");
  const group = (examples) => examplePictures(job, audit, examples, ({ path }) => path);
  const tally = `${count(groups.flat().length, "photo")} in ${count(groups.length, "group")}`;
  return [
    h("h3", `Near-duplicates: ${tally}`),
    quiet("Each group stayed in one fold. The table of photos lists them under `duplicate_group`."),
    unfolding("The largest groups", () => h("div.figures.kinds", duplicate_examples.map(group))),
  ];
}

function doubtfulLabels(job, audit) {
  const doubtful = audit.data.doubtful_labels;
  if (!doubtful.length) return audit.accuracy && h("p", "No label stands out as wrong.");
  const caption = ({ label, suggested }) => [
    "Labelled ",
    h("strong", label),
    `, but predicted as ${suggested}`,
  ];
  const [pictured, paths] = [
    doubtful.filter((one) => one.picture),
    doubtful.map((one) => one.path),
  ];
  return [
    h("h3", `Labels that may be wrong: ${doubtful.length}`),
    quiet(
      "The model contradicts these labels confidently, so either the label or the model is wrong.",
    ),
    examplePictures(job, audit, pictured, caption),
    pictured.length < doubtful.length && photosByPath(job, audit, paths, "All of them"),
  ];
}

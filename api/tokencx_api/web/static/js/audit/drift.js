// How an audit's second set of photos differs from the audited one.

import { h, quiet, section } from "../dom.js";
import { cropStrip, examplePictures, photosByPath } from "./photos.js";

const NO_CHANGE =
  "No concept of the bank appeared, vanished or changed class by more than chance would explain.";

export function driftSection(job, audit) {
  const { source, changes, drift } = audit.against;
  function shift({ summary, photos_from, photos, examples }) {
    const set = photos_from === "against" ? audit.against : audit;
    return h(
      "article.stack.named",
      h("p", summary),
      examplePictures(job, set, examples, ({ predicted }) => `called ${predicted}`),
      photosByPath(job, set, photos, `All such photos of ${set.source}`),
    );
  }
  const change = ({ summary, suspect, crops }) =>
    h(
      "article.stack.named",
      h("p", summary, suspect !== null && ` It is suspect ${suspect + 1}.`),
      cropStrip(job, crops),
    );
  return section(
    `What differs in ${source}`,
    // An audit of version 1 tested only the concepts within each class.
    drift ? h("p.verdict", drift.verdict) : !changes.length && quiet(NO_CHANGE),
    drift?.shifts.map(shift),
    changes.map(change),
  );
}

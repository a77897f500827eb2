// How an audit's second set of photos differs from the audited one.

import { h, section } from "../dom.js";
import { cropStrip, examplePictures, photosByPath } from "./photos.js";

const HEADLINES = {
  drift: "Drift found",
  none: "No drift found",
  inconclusive: "Too few photos to test for drift",
};

export const driftStatus = ({ status, verdict }) =>
  h(
    `section.card.stack.status.${status}`,
    { "aria-label": "Drift" },
    h("h2", HEADLINES[status]),
    h("p.verdict", verdict),
  );

/** The photos behind each change. An audit of version 1 has `changes`, and no `drift`. */
export function driftSection(job, audit) {
  const { source, changes, drift } = audit.against;
  if (!changes.length && !drift?.shifts.length) return null;
  function shift({ summary, finding, p_value, photos_from, photos, examples }) {
    const set = photos_from === "against" ? audit.against : audit;
    return h(
      "article.stack.named",
      h(
        "p",
        summary,
        finding?.kind === "suspect" && ` It is suspect ${finding.index + 1}.`,
        h("span.quiet", ` (corrected p = ${p_value.toPrecision(1)})`),
      ),
      examplePictures(job, set, examples, ({ predicted }) => `predicted as ${predicted}`),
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
    `Drift from ${audit.source} to ${source}`,
    drift?.shifts.map(shift),
    changes.map(change),
  );
}

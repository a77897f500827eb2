// How an audit's second set of photos differs from the audited one.

import { h, quiet } from "../dom.js";
import { cropStrip } from "./photos.js";

export function differences(job, { against: { changes } }) {
  const card = ({ summary, suspect, crops }) =>
    h(
      "article.stack.named",
      h("p", summary, suspect !== null && ` It is suspect ${suspect + 1}.`),
      cropStrip(job, crops),
    );
  const none =
    "No concept of the bank appeared, vanished or changed class by more than chance would explain.";
  return changes.length ? changes.map(card) : quiet(none);
}

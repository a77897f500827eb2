// An audit's slices and suspects, each as a card with its evidence in photos.

import { bullets, count, h, quiet, unfolding } from "../dom.js";
import { bankLink, numbered } from "../parts/names.js";
import { state } from "../state.js";
import { accuracyChart } from "./chart.js";
import { cropStrip, examplePictures, photosByPath } from "./photos.js";

const capitalized = (text) => text[0].toUpperCase() + text.slice(1);
const heading = (words, strength) =>
  h("div.row", h("h3", h("bdi", words)), h(`span.tag.${strength}`, strength));

/** Only the user's own name may stand in a heading, since nothing has checked a suggestion. */
export function thingTitle({ name, concepts, label }) {
  const which = `${numbered(concepts)} of ${label}`;
  return name ? `“${name}” (${which})` : which;
}

export const leadOf = (audit, { kind, index }) =>
  (kind === "slice" ? audit.slices : audit.suspects)[index];

export function leadTitle(audit, finding) {
  const lead = leadOf(audit, finding);
  const title = finding.kind === "slice" ? lead.title : thingTitle(lead);
  return `${capitalized(finding.kind)} ${finding.index + 1}: ${title}`;
}

/** The leading finding shows its chart at once. `actions` stand at the card's end. */
export function leadCard(context, finding, isLeading, actions) {
  const lead = leadOf(context.audit, finding);
  return h(
    "article.stack.named",
    heading(leadTitle(context.audit, finding), lead.strength),
    (finding.kind === "slice" ? sliceEvidence : suspectEvidence)(context, lead, isLeading),
    actions,
  );
}

function sliceEvidence({ job, audit }, slice, isLeading) {
  const { sides, against, against_examples, groups } = slice;
  const side = (one) =>
    h(
      "div.stack.side",
      h("p", h("strong", `${capitalized(one.name)}: `), describeSide(one)),
      examplePictures(job, audit, one.examples),
    );
  const outcome = ({ label, predicted }) =>
    predicted === label ? `${label}, right` : [`${label}, `, h("strong", `taken for ${predicted}`)];
  const going = count(against.length, "photo goes", "photos go");
  const chart = () => accuracyChart(groups);
  return [
    !isLeading && h("p", slice.summary),
    h("div.figures.kinds", sides.map(side)),
    against_examples.length > 0 && [
      h("p", h("strong", `${going} against it,`), " the clearest first:"),
      examplePictures(job, audit, against_examples, outcome),
    ],
    isLeading && chart(),
    slice.findings.map((words) => h("p", words)),
    !isLeading && unfolding("Accuracy by class and kind", chart),
    photosByPath(job, audit, against, "All photos that go against it"),
  ];
}

function describeSide({ photos, classes, description, suggested_name }) {
  const labels = classes.map((label) => `“${label}”`);
  const called = new Intl.ListFormat("en-GB", { type: "disjunction" }).format(
    labels.length > 4 ? [...labels.slice(0, 3), `${labels.length - 3} more`] : labels,
  );
  return [
    `${count(photos, "photo")}${called && `, which the model tends to call ${called}`}.`,
    description && ` They tend to be ${description}.`,
    suggested_name && ` A suggested name for them is “${suggested_name}” (model-labelled).`,
  ];
}

function suspectEvidence({ job, audit, hasBank }, suspect, isLeading) {
  const { name, suggested_name, reasons, findings, class_id } = suspect;
  const sentences = (title, all) => all.length > 0 && h("div", h("h4", title), bullets(all));
  const [groups, bank] = [suspectGroups(suspect), { name: audit.bank, sha256: audit.bank_sha256 }];
  return [
    Boolean(suggested_name) &&
      !name &&
      quiet(`It looks like “${suggested_name}” (model-labelled).`),
    cropStrip(job, suspect.crops),
    isLeading && groups.length > 0 && accuracyChart(groups),
    h(
      "div.figures",
      sentences("Why it is suspected", reasons),
      sentences("What it does to the accuracy", findings),
    ),
    photosByPath(job, audit, suspect.photos, "Photos that show it"),
    photosByPath(
      job,
      audit.against,
      suspect.photos_against,
      "Photos of the other set that show it",
    ),
    hasBank && state.models.includes(job.model) && h("p", bankLink(job.model, bank, class_id)),
  ];
}

/** A suspect's accuracies as the rows of a chart, in the order of the report. */
function suspectGroups({ label: own, accuracy }) {
  const others = "other classes";
  return [
    [own, "with it", accuracy.with_it, false],
    [own, "without it", accuracy.without_it, true],
    [own, "painted over", accuracy.erased, true],
    [others, "with it", accuracy.others_with_it, true],
    [others, "painted over", accuracy.others_erased, false],
    [others, "before pasting", accuracy.before_pasting, false],
    [others, "with it pasted on", accuracy.pasted, true],
  ]
    .filter(([, , rate]) => rate)
    .map(([label, group, rate, is_against]) => ({ label, group, accuracy: rate, is_against }));
}

// What an audit found: its verdict, its suspects, what changed between two sets, and the errors.

import { blob, json } from "../api.js";
import { fill, h, latest, note, quiet, save, warning } from "../dom.js";
import { paged } from "../parts/concepts.js";
import { leftOut } from "../parts/jobs.js";
import { badge, bankLink } from "../parts/names.js";
import { picture } from "../parts/pictures.js";
import { state } from "../state.js";
import { accuracyOf } from "./accuracy.js";
import { auditedTiles, auditFile } from "./photos.js";
import { repairOffer } from "./repair.js";

const SUSPECTS = 3; // at first, unless more are strong or possible

export async function readAudit(job, _, signal) {
  const skipped = await leftOut(job, signal);
  if (job.state !== "finished") return skipped;
  const [audit, { banks }] = await Promise.all(
    [`jobs/${job.id}/audit`, `banks/${job.model}`].map((path) => json(path, { signal })),
  );
  const hasBank = banks.some(
    ({ name, sha256 }) => name === audit.bank && sha256 === audit.bank_sha256,
  );
  const section = (title, ...children) =>
    h("section.card.stack", { "aria-label": title }, h("h2", title), ...children);
  const { suspects, against } = audit;
  const list = h("div.stack");
  const card = (suspect) => suspectCard(job, audit, suspect, hasBank);
  const leads = suspects.filter(({ strength }) => strength !== "weak").length;
  return [
    h(
      "section.card.stack.sentence",
      { "aria-label": "Verdict" },
      h("h2", audit.verdict),
      !job.bank && quiet(`It built the bank ${audit.bank} from these photos.`),
      audit.warnings.map(warning),
      skipped,
      downloads(job, [
        ["Download the report", `jobs/${job.id}/report`, "report.html"],
        ["Download the table of photos", auditFile(job, "predictions.csv"), "predictions.csv"],
      ]),
    ),
    suspects.length > 0 &&
      section(
        "Suspects",
        quiet("A suspect is a lead for you to judge: look at its crops before you repair it."),
        !hasBank && note(`The bank ${audit.bank} no longer exists, so audit again to repair.`),
        list,
        paged(list, suspects, card, SUSPECTS, "Show weaker suspects", leads || SUSPECTS),
      ),
    against &&
      section(
        "What changed",
        against.changes.map((change) => thingCard(job, change, [], h("p", change.summary))),
        !against.changes.length && quiet("No concept appeared, vanished or changed its class."),
      ),
    section("Accuracy", accuracyOf(job, audit, audit)),
    against && section("Accuracy on the other set", accuracyOf(job, against, audit)),
  ];
}

/** files: [words, path, name]. A link could not carry the key. */
function downloads(job, files) {
  const problems = h("div");
  const fetchFile = latest(problems, async (signal, path, name) => {
    save(await blob(path, { signal }), `audit-${job.id.slice(-6)}.${name}`);
    fill(problems);
  });
  const button = ([words, ...file]) => h("button", { onclick: () => fetchFile(...file) }, words);
  return [h("div.row", files.map(button)), problems];
}

/** Concepts of one class that show the same thing. */
function thingCard(job, { label, concepts, name, suggested_name, crops }, tags, ...children) {
  const isSuggested = Boolean(suggested_name && !name);
  const numbers = `${concepts.length > 1 ? "concepts" : "concept"} ${concepts.join(", ")}`;
  const crop = (file, at) => h("span.crop.fixed", picture(auditFile(job, file), `Crop ${at + 1}`));
  return h(
    "article.stack.named",
    h(
      "div.row",
      h(
        "h3.row",
        h("bdi", `${label}:`),
        h(isSuggested ? "bdi.suggested" : "bdi", name ?? suggested_name ?? numbers),
        Boolean(name ?? suggested_name) && concepts.map(badge),
      ),
      isSuggested && h("span.quiet", "model-labelled"),
      tags,
    ),
    h("div.strip", crops.map(crop)),
    ...children,
  );
}

function suspectCard(job, audit, suspect, hasBank) {
  const { strength, reasons, findings, class_id } = suspect;
  const sentences = (title, all) =>
    all.length > 0 &&
    h(
      "div",
      h("h4", title),
      h(
        "ul",
        all.map((words) => h("li", words)),
      ),
    );
  const bank = { name: audit.bank, sha256: audit.bank_sha256 };
  return thingCard(
    job,
    suspect,
    h(`span.tag.${strength}`, `${strength} suspect`),
    h("div.figures", sentences("Why it stands out", reasons), sentences("What it does", findings)),
    showing(job, audit, suspect.photos, "Photos that show it"),
    showing(job, audit.against, suspect.photos_against, "Photos of the other set that show it"),
    hasBank &&
      h(
        "div.row.ends",
        repairOffer(job, audit, suspect),
        job.model === state.model && h("p", bankLink(bank, class_id)),
      ),
  );
}

function showing(job, set, paths, title) {
  if (!paths.length) return null;
  const byPath = new Map(set.photos.map((photo) => [photo.path, photo]));
  const photos = paths.map((path) => byPath.get(path));
  return h("details", h("summary", `${title} (${paths.length})`), auditedTiles(job, photos));
}

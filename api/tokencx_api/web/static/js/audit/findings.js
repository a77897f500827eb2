// An audit in the order of its report: the status, the leading finding, and what to do next.

import { json } from "../api.js";
import { bullets, h, quiet, section, unfolding, warning } from "../dom.js";
import { paged } from "../parts/concepts.js";
import { downloads, leftOut } from "../parts/jobs.js";
import { listOf } from "../state.js";
import { errorsOf, overallAccuracy } from "./accuracy.js";
import { dataChecks } from "./data.js";
import { driftSection, driftStatus } from "./drift.js";
import { leadCard } from "./leads.js";
import { auditFile } from "./photos.js";
import { repairOffer } from "./repair.js";

const LEADS = 3; // at first, and with each click
const HEADLINES = {
  shortcut: "Shortcut found",
  possible: "Possible shortcut",
  clear: "No shortcut found",
  inconclusive: "Inconclusive",
};

export async function readAudit(job, _, signal) {
  const skipped = await leftOut(job, signal);
  if (job.state !== "finished") return skipped;
  const [audit, banks] = await Promise.all([
    json(`jobs/${job.id}/audit`, { signal }),
    listOf("banks", job.model, signal),
  ]);
  const { status, against } = audit;
  const hasBank = banks.some(
    ({ name, sha256 }) => name === audit.bank && sha256 === audit.bank_sha256,
  );
  const context = { job, audit, hasBank };
  const leading = status === "inconclusive" ? undefined : audit.findings[0];
  const checked = audit.checked.length > 0 && section("What was checked", bullets(audit.checked));
  const accuracy = overallAccuracy(audit);
  const errors = (set) =>
    section(`${set.accuracy ? "Errors in" : "Photos of"} ${set.source}`, errorsOf(job, set, audit));
  return [
    h(
      `section.card.stack.status.${status}`,
      { "aria-label": "Status" },
      h("h2", HEADLINES[status]),
      h("p.verdict", audit.verdict),
      audit.gates.map(gateOutcome),
      audit.warnings.map(warning),
      skipped,
    ),
    against?.drift && driftStatus(against.drift),
    leading &&
      h(
        "section.card.stack",
        { "aria-label": "Leading finding" },
        leadCard(context, leading, true),
      ),
    section(
      "What to do next",
      h(
        "ol",
        audit.next_steps.map(({ text }) => h("li", text)),
      ),
      leading && repairOffer(context, leading),
      downloads(job, [
        ["Download the report", job.report_url, "report.html"],
        ["Download the table of photos", auditFile(job, "predictions.csv"), "predictions.csv"],
      ]),
    ),
    against && driftSection(job, audit),
    status === "clear" && checked,
    accuracy && section("Accuracy", accuracy),
    otherLeads(context, leading),
    audit.data && section("The data", dataChecks(job, audit)),
    errors(audit),
    against && errors(against),
    status !== "clear" && checked,
  ];
}

const gateOutcome = ({ name, passed, reason }) =>
  h("p", h("strong", `The gate ${name} ${passed ? "passed" : "failed"}.`), ` ${reason}`);

function otherLeads(context, leading) {
  const { findings, slices, suspects, against } = context.audit;
  const weakOf = (kind, leads) =>
    leads.flatMap(({ strength }, index) => (strength === "weak" ? [{ kind, index }] : []));
  const others = findings.filter((finding) => finding !== leading);
  const weak = [...weakOf("slice", slices), ...weakOf("suspect", suspects)];
  if (!others.length && !weak.length) return null;
  function cards(all) {
    const list = h("div.stack");
    const card = (finding) => leadCard(context, finding, false, repairOffer(context, finding));
    return [list, paged(list, all, card, LEADS, "Show more leads")];
  }
  return section(
    leading ? "Other leads" : "Leads",
    quiet(
      `A slice is a difference between whole photos that the predictions follow. A suspect is something in one place that the model seems to rely on, and that may be no part of the object. Only you can judge whether it belongs to the class.${against ? " A suspect's figures cover both sets." : ""}`,
    ),
    cards(others),
    weak.length > 0 && unfolding(`Weak leads (${weak.length})`, () => cards(weak)),
  );
}

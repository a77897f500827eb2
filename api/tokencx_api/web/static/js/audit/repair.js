// Starting the repair of an audit's finding, and what a repair changed.

import { json } from "../api.js";
import {
  field,
  fill,
  form,
  h,
  latest,
  note,
  once,
  pause,
  percent,
  quiet,
  section,
  starter,
  table,
  unfolding,
  warning,
} from "../dom.js";
import { downloads, leftOut, nameInput } from "../parts/jobs.js";
import { link, loadModels, state } from "../state.js";
import { rateBar, written } from "./chart.js";
import { leadTitle, thingTitle } from "./leads.js";

const NOTICED_WITHIN = 10; // seconds, in which a worker starts to load a new model
const HELD_OUT = ["valid", "test"];
const EDITED = ["pasted", "erased"]; // the rows of a repair that are not of real photos
const HEADLINES = {
  fixed: "Fixed",
  reduced: "Reduced",
  not_fixed: "Not fixed",
  cannot_tell: "Cannot tell",
};

/** Why a finding cannot be repaired from this page, if it cannot. */
function obstacle({ job, audit, hasBank }, { kind }) {
  if (job.options.training === false || audit.photos.every(({ split }) => HELD_OUT.includes(split)))
    return "A repair must not learn from held-out photos. To repair this, audit the training photos.";
  if (!audit.accuracy) return "A repair needs photos with labels.";
  if (!state.access.admin) return "A repair needs an admin key.";
  if (!state.models.includes(job.model))
    return `This server does not serve ${job.model}, so it cannot repair it.`;
  if (kind === "suspect" && !hasBank)
    return `The bank ${audit.bank} no longer exists, so audit again to repair this suspect.`;
  return null;
}

/** A button that repairs one of `audit.findings`. A weak lead is none of them, and gets none. */
export function repairOffer(context, finding) {
  const { job, audit } = context;
  const number = audit.findings.indexOf(finding) + 1;
  if (!number) return null;
  const reason = obstacle(context, finding);
  if (reason) return number === 1 && quiet(reason);
  const [place, problems] = [h("div.stack"), h("div")];
  const start = once(problems, async (_, { name }) => {
    const asked = { folder: job.folder, audit_job: job.id, finding: number, name };
    const { id } = await json(`repairs/${job.model}`, { json: asked });
    location.hash = link("audit", { job: id });
    scrollTo(0, 0);
  });
  function ask() {
    const input = nameInput(`${job.model.slice(0, 55)}-repaired`);
    fill(
      place,
      h("p", h("strong", leadTitle(audit, finding))),
      quiet(
        `A copy of ${job.model} learns from the audited photos to do without it, and is judged on real photos that it has not seen. The model itself stays as it is.`,
      ),
      form(
        "form.row.ends",
        start,
        field("New model's name", input),
        starter("button.primary", { type: "submit" }, "Start repair"),
      ),
      problems,
    );
    input.focus();
  }
  const words = `Repair ${finding.kind} ${finding.index + 1}`;
  fill(place, h(number === 1 ? "button.primary" : "button", { onclick: ask }, words));
  return place;
}

export async function readRepair(job, _, signal) {
  const skipped = await leftOut(job, signal);
  if (job.state !== "finished") return skipped;
  const stored = await json(job.report_url, { query: { format: "json" }, signal });
  // A repair of version 1 was judged on pasted photos, and lacks these fields.
  const repair = { verdict: "cannot_tell", is_kept: true, groups: [], remedies: [], ...stored };
  const { accuracy, groups, classes, remedies, shortcut } = repair;
  const edited = accuracy.filter(({ slice }) => EDITED.includes(slice));
  const real = accuracy.filter((row) => !edited.includes(row));
  const wasTried = remedies.length > 0 || repair.format_version === 1;
  const chart = (rows) => beforeAndAfter(rows, wasTried);
  const folded = (title, rows) => rows.length > 0 && unfolding(title, () => chart(rows));
  const audited = job.options.audit_job;
  return [
    h(
      `section.card.stack.status.${repair.verdict}`,
      { "aria-label": "Verdict" },
      h("h2", HEADLINES[repair.verdict]),
      h("p.verdict", repair.summary),
      h(
        "p",
        `The repair was of ${shortcut?.title ?? repair.removed.map(thingTitle).join(", and ")}. `,
        audited && h("a", { href: link("audit", { job: audited }) }, "See the audit"),
      ),
      repair.warnings.map(warning),
      skipped,
    ),
    section(
      "Accuracy on real photos",
      quiet("No photo was scored by a model that the repair had trained on it."),
      chart(real),
      folded("By class and group", groups),
      folded("By class", classes),
      folded("On edited photos, which do not count for the verdict", edited),
      remedies.length > 0 && unfolding("The remedies that were tried", () => remedyTable(remedies)),
    ),
    section(
      "What to do next",
      repair.to_collect && h("p", repair.to_collect),
      note(repair.next_step),
      repair.is_kept && sideBySide(repair, signal),
      downloads(job, [["Download the report", job.report_url, "report.html"]]),
    ),
  ];
}

/** The link to both models on one photo. It comes once the server has loaded the new one. */
function sideBySide({ model, new_model: compare }, signal) {
  const place = h("div", { "aria-live": "polite" });
  async function offer() {
    const giveUp = performance.now() + 1000 * NOTICED_WITHIN;
    for (; ; await pause(0.5)) {
      const listed = (await loadModels(signal)).find(({ name }) => name === compare);
      if (listed ? listed.state !== "loading" : performance.now() > giveUp) break;
      fill(place, quiet(`Waiting for the server to load ${compare}…`));
    }
    const absent = [model, compare].find((name) => !state.models.includes(name));
    const words = `See ${model} and ${compare} side by side on a photo`;
    fill(
      place,
      absent
        ? quiet(`This server does not serve ${absent}, so the page cannot show both models.`)
        : h("a", { href: link("explain", { model, compare }) }, words),
    );
  }
  latest(place, offer)();
  return place;
}

/** Two bars for each set of photos. Unlike a table of four columns, this fits a phone. */
function beforeAndAfter(rows, hasAfter) {
  const points = (part) =>
    Math.round(100 * part).toLocaleString("en", { signDisplay: "exceptZero" });
  function pair({ slice, photos, label, group, is_against, before, after, change }) {
    const isAgainst = is_against || slice === "against";
    const title = slice === "group" ? `${label}, ${group}` : (label ?? photos);
    const line = (when, rate) => [
      h("span.quiet", when),
      rateBar(rate, isAgainst),
      h("span", written(rate)),
    ];
    return h(
      "div.pair",
      h(
        "p",
        h("strong", h("bdi", title), is_against && slice === "group" && " (against)"),
        hasAfter &&
          change &&
          h(
            "span.quiet",
            ` (the change has a 95 % CI of ${change.map(points).join(" to ")} points)`,
          ),
      ),
      line("Before", before),
      hasAfter && line("After", after),
    );
  }
  return h("div.stack", rows.map(pair));
}

function remedyTable(remedies) {
  const row = ({ description, is_chosen, against, elsewhere }) => [
    [description, is_chosen && h("span.tag", "chosen")],
    ...[against, elsewhere].map((rate) => (rate ? percent(rate.value) : "none")),
  ];
  return [
    table(["Remedy", "Against the shortcut", "Elsewhere"], remedies.map(row)),
    quiet("Each is shown with its best setting, which flatters these figures."),
  ];
}

// Audit: start a job over many photos, and read what it found.

import { json } from "../api.js";
import { count, field, fill, h, latest, once, openDialog, quiet, select } from "../dom.js";
import { recentJobs, watchJob } from "../parts/jobs.js";
import { link, loadBanks } from "../state.js";
import { browseJob } from "./browse.js";
import { readAudit } from "./findings.js";
import { jobForm } from "./form.js";
import { readRepair } from "./repair.js";

const READERS = { explain: browseJob, audit: readAudit, repair: readRepair };

export function auditView() {
  const [chooser, report] = [h("div.row.ends"), h("div.stack")];
  const starter = jobForm();

  let listed; // the pages of jobs that have been read
  let shown; // the job in view, which may lie on a later page

  function drawChooser() {
    const onchange = (event) => {
      location.hash = link("audit", { job: event.target.value });
    };
    const others = listed.jobs.filter(({ id }) => id !== shown?.id);
    const jobs = shown ? [shown, ...others].sort(newestFirst) : others;
    const choices = jobs.map((job) => [job.id, describe(job)]);
    if (!shown) choices.unshift(["", "Choose a job"]);
    fill(
      chooser,
      jobs.length > 0 && field("Job", select(choices, shown?.id, { onchange, "data-key": "job" })),
      listed.next && h("button", { onclick: listMore, "data-key": "older" }, "List older jobs"),
    );
  }

  const listMore = once(chooser, async () => {
    const { jobs, next } = await recentJobs(Object.keys(READERS), undefined, {
      before: listed.next,
    });
    listed = { jobs: [...listed.jobs, ...jobs], next };
    drawChooser();
  });

  const show = latest(report, async (signal, view) => {
    starter.update(view);
    starter.element.open = !view.job; // a job that was asked for comes first
    fill(report);
    listed = await recentJobs(Object.keys(READERS), signal);
    const id = view.job || listed.jobs[0]?.id;
    shown = listed.jobs.find((job) => job.id === id);
    drawChooser();
    if (!id) return;
    const asked = shown ?? (await json(`jobs/${encodeURIComponent(id)}`, { signal }));
    if (!READERS[asked.kind]) throw new Error("That job is of another kind than this view shows.");
    const progress = h("div.stack");
    fill(report, subject(asked), progress);
    shown = await watchJob(id, progress, signal);
    drawChooser();
    if (!asked.ended_at) await loadBanks(); // an audit may have built one
    const read = await READERS[asked.kind](shown, view, signal);
    signal.throwIfAborted();
    progress.hidden = shown.state === "finished" && !shown.error;
    fill(report, subject(shown), progress, read, retention(shown));
  });

  /** Says when the job expires, and offers to delete it now. */
  function retention(job) {
    const [problems, held] = [h("div"), job.folder ? "its results" : "its results and uploads"];
    const purge = once(problems, async () => {
      await json(`jobs/${job.id}`, { method: "DELETE", query: { purge: true } });
      history.replaceState(null, "", "#audit"); // in place of the dialog's step
      problems.closest("dialog").close();
      show({});
    });
    const confirm = () =>
      openDialog(
        "Delete this job?",
        h("p", `This deletes ${held} now. Folders on the server, banks and models stay.`),
        h("div", h("button.primary", { onclick: purge }, "Delete it")),
        problems,
      );
    return h(
      "div.row",
      quiet(`This job expires on ${written(job.expires_at)}, and ${held} are then deleted.`),
      h("button.small", { onclick: confirm }, "Delete it now"),
    );
  }

  return { element: h("div.stack", starter.element, chooser, report), show };
}

const newestFirst = (a, b) => new Date(b.created_at) - new Date(a.created_at);
const written = (moment) =>
  new Date(moment).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
const lastPart = (path) => path?.split(/[\\/]/).at(-1);

function source({ kind, folder, options }) {
  const photos = lastPart(folder) ?? "Uploads";
  if (kind === "repair") return `Repair named “${options.name}”, on ${photos}`;
  if (kind === "explain") return photos;
  return `Audit of ${photos}${options.against ? ` against ${lastPart(options.against)}` : ""}`;
}

/** What tells two jobs over the same photos apart. */
function settings({ model, bank, options }) {
  const { target = [], versus, method = "token_cx" } = options;
  return [
    `model ${model}`,
    bank && `bank ${bank}`,
    target.length > 0 && `class ${target.join(", ")}`,
    versus && `versus ${versus}`,
    method !== "token_cx" && `method ${method}`,
  ].filter(Boolean);
}

const subject = (job) =>
  h("h2.subject", h("bdi", source(job)), h("span.quiet", ` ${settings(job).join(", ")}`));

function describe(job) {
  const facts = [
    job.kind === "explain" && job.total !== null && count(job.total, "photo"),
    ...settings(job),
    written(job.created_at),
  ];
  const ending = ["cancelled", "failed"].includes(job.state) ? ` (${job.state})` : "";
  return `${source(job)}${ending}: ${facts.filter(Boolean).join(", ")}`;
}

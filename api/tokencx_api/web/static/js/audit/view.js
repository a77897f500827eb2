// Audit: start a job over many photos, and read what it found.

import { json } from "../api.js";
import { count, field, fill, h, latest, select } from "../dom.js";
import { recentJobs, watchJob } from "../parts/jobs.js";
import { link } from "../state.js";
import { browseJob } from "./browse.js";
import { jobForm } from "./form.js";

const READERS = { explain: browseJob };

export function auditView() {
  const [chooser, report] = [h("div.row"), h("div.stack")];
  const starter = jobForm();

  function drawChooser(jobs, id) {
    const onchange = (event) => {
      location.hash = link("audit", { job: event.target.value });
    };
    const choices = jobs.map((job) => [job.id, describe(job)]);
    if (!jobs.some((job) => job.id === id)) choices.unshift(["", "Choose a job"]);
    const menu = select(choices, id, { onchange, "data-key": "job" });
    fill(chooser, jobs.length > 0 && field("Job", menu));
  }

  const show = latest(report, async (signal, view) => {
    starter.update(view);
    fill(report);
    const { jobs } = await recentJobs(Object.keys(READERS), signal);
    const id = view.job || jobs[0]?.id;
    drawChooser(jobs, id);
    if (!id) return;
    const asked = await json(`jobs/${encodeURIComponent(id)}`, { signal });
    if (!READERS[asked.kind]) throw new Error("That job is of another kind than this view shows.");
    const progress = h("div.stack");
    fill(report, subject(asked), progress);
    const job = await watchJob(id, progress, signal);
    const others = jobs.filter((each) => each.id !== id);
    drawChooser([job, ...others].sort(newestFirst), id);
    const read = await READERS[job.kind](job, view, signal);
    signal.throwIfAborted();
    fill(report, subject(job), progress, read);
  });

  return { element: h("div.stack", starter.element, chooser, report), show };
}

const newestFirst = (a, b) => new Date(b.created_at) - new Date(a.created_at);
const source = ({ folder }) => folder?.split(/[\\/]/).at(-1) ?? "Uploads";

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
  const when = new Date(job.created_at).toLocaleString(undefined, {
    dateStyle: "medium",
    timeStyle: "short",
  });
  const facts = [job.total !== null && count(job.total, "photo"), ...settings(job), when];
  const ending = ["cancelled", "failed"].includes(job.state) ? ` (${job.state})` : "";
  return `${source(job)}${ending}: ${facts.filter(Boolean).join(", ")}`;
}

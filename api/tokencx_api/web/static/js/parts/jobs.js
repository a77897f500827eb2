// Watching a job of any kind.

import { blob, json, lines } from "../api.js";
import { count, failure, fill, h, latest, once, pause, save, starter, warning } from "../dom.js";

const LISTED = 100; // of the photos that could not be used
// What a kind of job is called, and what it counts, if that means something to a person.
const KINDS = {
  explain: [() => "Job", "photo"],
  build: [({ bank, model }) => `Build of ${bank} for ${model}`, "photo"],
  exemplars: [() => "Exemplars", "class", "classes"],
  naming: [() => "Naming", "class", "classes"],
  audit: [() => "Audit"],
  repair: [() => "Repair"],
};

/** A page of the jobs of these kinds, the newest first, and `next` to give as `before`. */
export const recentJobs = (kind, signal, query) =>
  json("jobs", { query: { kind, ...query }, signal });

/** Shows a job's progress in `place` until it ends, and returns it as it ended. */
export async function watchJob(id, place, signal) {
  const path = `jobs/${encodeURIComponent(id)}`;
  const [words, remark, problems] = [h("span"), h("div"), h("div")];
  const progress = h("progress", { "aria-label": "Progress" });
  const onclick = latest(problems, () => json(path, { method: "DELETE" }));
  const cancel = h("button", { onclick }, "Cancel");
  let told;
  for (let wait = 0.1; ; wait = Math.min(1.5 * wait, 1)) {
    const job = await json(path, { signal });
    const [subject, ...unit] = KINDS[job.kind];
    const isCounted = job.total !== null && unit.length > 0;
    const done = isCounted ? `: ${job.done} of ${count(job.total, ...unit)}` : "";
    fill(words, `${subject(job)} ${job.state}${done}.`);
    Object.assign(progress, { max: job.total || 1, value: job.done });
    // Drawn once, since a button that is replaced under the pointer loses its click.
    if (!place.contains(words))
      fill(place, h("div.row", words, progress, cancel), remark, problems);
    if (job.ended_at || told !== job.error?.detail)
      fill(remark, job.error && (job.ended_at ? failure : warning)(job.error.detail));
    told = job.error?.detail;
    if (job.ended_at) {
      progress.remove();
      cancel.remove();
      return job;
    }
    await pause(wait);
  }
}

/** A button that starts a job by a POST to `path`, and watches it in its own place. */
export function jobButton(words, path, query, onFinished) {
  const output = h("div.stack", { "aria-live": "polite" });
  const onclick = once(output, async (signal) => {
    const { id } = await json(path, { method: "POST", query });
    const job = await watchJob(id, output, signal);
    if (job.state === "finished") await onFinished(job, output);
  });
  return [starter("button", { onclick }, words), output];
}

/** Result lines that hold an error. */
export function skippedPhotos(results, total) {
  const items = results
    .slice(0, LISTED)
    .map(({ path, error }) => h("li", h("bdi", path), `: ${error.detail}`));
  return (
    total > 0 &&
    h("details", h("summary", `${count(total, "photo")} could not be used`), h("ul", items))
  );
}

/** The classes and photos that a job skipped, for the kinds whose results hold nothing else. */
export async function leftOut(job, signal) {
  const results = await lines(job.results_url, { query: { limit: job.failed + 1000 }, signal });
  const isClass = (result) => result.class !== undefined;
  return h(
    "div.stack",
    results.filter(isClass).map(({ error }) => warning(error.detail)),
    skippedPhotos(
      results.filter((result) => !isClass(result)),
      job.failed,
    ),
  );
}

/** Buttons that save a job's files, each given as [words, path, name]. A link has no key. */
export function downloads(job, files) {
  const problems = h("div");
  const fetchFile = latest(problems, async (signal, path, name) => {
    save(await blob(path, { signal }), `${job.kind}-${job.id.slice(-6)}.${name}`);
    fill(problems);
  });
  const button = ([words, ...file]) => h("button", { onclick: () => fetchFile(...file) }, words);
  return [h("div.row", files.map(button)), problems];
}

/** For the name of the bank or the model that a job makes. */
export const nameInput = (value) =>
  h("input", {
    name: "name",
    value,
    required: true,
    maxlength: 64,
    pattern: "[A-Za-z0-9][A-Za-z0-9._\\-]*",
    title: "Letters, digits, dots, dashes and underscores",
  });

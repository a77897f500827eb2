// Watching a job or a build.

import { json } from "../api.js";
import { count, failure, fill, h, latest, pause, warning } from "../dom.js";

/** Shows a job's progress in `place` until it ends, and returns it as it ended. */
export async function watchJob(id, place, signal) {
  const problems = h("div");
  const cancel = latest(problems, () => json(`jobs/${id}`, { method: "DELETE" }));
  for (;;) {
    const job = await json(`jobs/${id}`, { signal });
    const photos =
      job.total === null ? "counting photos" : `${job.done} of ${count(job.total, "photo")}`;
    const subject = job.kind === "build" ? `Build of ${job.bank}` : "Job";
    fill(
      place,
      h(
        "div.row",
        h("span", `${subject} ${job.state}: ${photos}.`),
        !job.ended_at &&
          h("progress", { value: job.done, max: job.total || 1, "aria-label": "Progress" }),
        !job.ended_at && h("button", { onclick: cancel, "data-key": "cancel" }, "Cancel"),
      ),
      job.error && (job.ended_at ? failure : warning)(job.error.detail),
      problems,
    );
    if (job.ended_at) return job;
    await pause(0.7);
  }
}

/** Result lines that hold an error. */
export function skippedPhotos(results, total) {
  const items = results
    .slice(0, 100)
    .map(({ path, error }) => h("li", h("bdi", path), `: ${error.detail}`));
  return (
    total > 0 &&
    h("details", h("summary", `${count(total, "photo")} could not be used`), h("ul", items))
  );
}

export const NO_FOLDERS =
  "This server reads no folders. To allow some, set `TOKENCX_IMAGE_ROOTS` where it runs.";

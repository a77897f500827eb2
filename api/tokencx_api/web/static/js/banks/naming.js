// The job that suggests names for a bank's concepts.

import { json } from "../api.js";
import { fill, form, h, once, starter } from "../dom.js";
import { recentJobs, watchJob } from "../parts/jobs.js";
import { state } from "../state.js";

/** Gives its form, and the place of its progress. A job that is under way is picked up again. */
export function namingOffer({ model, name }, onFinished) {
  const output = h("div.stack", { "aria-live": "polite" });
  const follow = once(output, async (signal, find) => {
    const job = await find();
    if (!job) return fill(output);
    if ((await watchJob(job.id, output, signal)).state !== "finished") return;
    state.edition += 1;
    onFinished();
  });
  function start(given) {
    const words = given.words
      .split(",")
      .map((word) => word.trim())
      .filter(Boolean);
    follow(() => json(`banks/${model}/suggestions`, { query: { bank: name }, json: { words } }));
  }
  recentJobs(["naming"]).then(
    ({ jobs }) => {
      const job = jobs.find((each) => !each.ended_at && each.model === model && each.bank === name);
      if (job) follow(() => job);
    },
    () => null,
  );
  const words = h("input", {
    name: "words",
    placeholder: "Your own words, if any",
    "aria-label": "More words to choose from, between commas",
    title: "More words to choose from, between commas: a scratch, a weld",
  });
  const button = starter("button", { type: "submit" }, "Suggest names");
  return [form("form.row.naming", start, words, button), output];
}

// Asking for an explanation, which with some methods takes minutes.

import { json, lines, photoForm } from "../api.js";
import { count, fill, h, pause } from "../dom.js";

const SLOW = 10; // passes, from which a method shows its progress
const paces = new Map(); // each model's seconds for a pass, as last measured

export const isSlow = (method) => method?.passes >= SLOW;
export const costOf = (method) => count(Math.round(method.passes), "pass", "passes");

/** What outlasts a request runs as a job, and its answer then holds an `index`. */
export async function ask(file, query, method, signal) {
  let answer;
  try {
    answer = await json("explain", { query, file, signal });
  } catch (error) {
    if (!["too_slow", "deadline_passed"].includes(error.code)) throw error;
    answer = await askByJob(file, query, signal);
  }
  if (method) paces.set(query.model, answer.timings_ms.compute / 1000 / method.passes);
  return answer;
}

async function askByJob(file, query, signal) {
  let job = await json("jobs", { query, body: photoForm([file]) });
  const stop = () =>
    json(`jobs/${job.id}`, { method: "DELETE", keepalive: true }).catch(() => null);
  addEventListener("pagehide", stop);
  try {
    while (!job.ended_at) {
      await pause(0.5);
      job = await json(`jobs/${job.id}`, { signal });
    }
  } finally {
    removeEventListener("pagehide", stop);
    if (!job.ended_at) stop();
  }
  const [result] = await lines(job.results_url, { signal });
  if (result && !result.error) return result;
  throw new Error((result ?? job).error?.detail ?? "Its job was cancelled.");
}

const duration = (seconds) =>
  seconds < 90 ? `${Math.round(seconds)} s` : `${Math.round(seconds / 60)} min`;

/** The wait for a slow method. The server tells no progress, so the bar goes by the clock. */
export function waiting(model, method, onCancel) {
  const [began, expected] = [performance.now(), method.passes * paces.get(model)];
  const [clock, progress] = [h("span.quiet"), h("progress", { "aria-label": "Progress" })];
  function tick() {
    const seconds = (performance.now() - began) / 1000;
    const isOnTime = seconds < expected;
    fill(clock, duration(seconds), isOnTime ? ` of about ${duration(expected + 1)}` : " so far");
    if (isOnTime) progress.value = seconds / expected;
    else progress.removeAttribute("value");
    setTimeout(() => clock.isConnected && tick(), 500);
  }
  tick();
  return h(
    "div.stack.waiting",
    h("p", `${method.title} costs ${costOf(method)} through the model.`),
    h("div.row", progress, clock, h("button", { onclick: onCancel }, "Cancel")),
  );
}

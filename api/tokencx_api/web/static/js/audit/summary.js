// A job's results, gathered by class.

import { lines } from "../api.js";

const PAGE = 5000;

/** Classes, the most photos first, and the first result lines that hold an error. */
export async function summarise(job, signal) {
  const classes = new Map();
  const errors = [];
  for (let offset = 0; offset < job.done; offset += PAGE) {
    for (const result of await lines(job.results_url, {
      query: { offset, limit: PAGE, maps: false },
      signal,
    })) {
      if (result.error && errors.length < 100) errors.push(result);
      for (const explanation of result.explanations ?? []) gather(classes, result, explanation);
    }
  }
  const found = [...classes.values()].sort(
    (a, b) => b.photos.length - a.photos.length || a.id - b.id,
  );
  return { classes: found, errors };
}

function gather(classes, { index, path }, { class_id, label, probability, bank, concepts }) {
  // Concepts that were fitted to one photo alone do not compare across photos.
  const byId = bank ? concepts.toSorted((a, b) => a.id - b.id) : [];
  if (!classes.has(class_id)) {
    classes.set(class_id, {
      id: class_id,
      label,
      bank: bank?.name,
      concepts: byId.map(({ id, name }) => ({ id, name })),
      photos: [],
    });
  }
  classes.get(class_id).photos.push({
    index,
    path,
    probability,
    share: byId.map(({ share }) => share),
    score: byId.map(({ score }) => score),
  });
}

/** A concept over a class's photos: its mean share and score, and how often it scores highest. */
export function strength(photos, id) {
  const mean = (measure) =>
    photos.reduce((sum, photo) => sum + photo[measure][id], 0) / photos.length;
  const leads = photos.filter(
    ({ score }) => score[id] > 0 && score[id] === Math.max(...score),
  ).length;
  return { share: mean("share"), score: mean("score"), leads };
}

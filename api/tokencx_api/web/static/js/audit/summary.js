// A job's results, gathered by class.

import { lines } from "../api.js";
import { EVERY_CLASS } from "../state.js";

const PAGE = 1000;
const ALL_PHOTOS = { class_id: EVERY_CLASS, label: "all photos" };

/** Classes, the most photos first, and the first result lines that hold an error. */
export async function summarise(job, signal) {
  const classes = new Map();
  const errors = [];
  for (let offset = 0; offset < job.done; offset += PAGE) {
    for (const result of await lines(job.results_url, {
      query: { offset, limit: PAGE, maps: false },
      signal,
    })) {
      if (!result.error) gather(classes, result);
      else if (errors.length < 100) errors.push(result);
    }
  }
  const found = [...classes.values()].sort(
    (a, b) => b.photos.length - a.photos.length || a.id - b.id,
  );
  // Beside a single class, "all photos" would only say it again.
  const isRepeated = found.length === 2 && classes.has(EVERY_CLASS) && !found[0].bank;
  return { classes: isRepeated ? found.slice(1) : found, errors };
}

/** What belongs to no class compares across all photos, and within each predicted class too. */
function gather(classes, result) {
  const { explanations, predictions, saved_concepts = [] } = result;
  const isForAll = explanations[0].class_id === EVERY_CLASS;
  for (const explanation of explanations) add(classes, explanation, result, explanation);
  if (isForAll && predictions.length) add(classes, predictions[0], result, explanations[0]);
  if (!isForAll && saved_concepts.length) add(classes, ALL_PHOTOS, result, {});
}

/** A concept's figures lie at its place, `at`, in each photo's lists. The saved ones come last. */
function add(classes, named, { index, path, saved_concepts = [] }, { class_id, bank, concepts }) {
  // Concepts that were fitted to one photo alone do not compare across photos.
  const byId = bank ? concepts.toSorted((a, b) => a.id - b.id) : [];
  const all = [...byId, ...saved_concepts];
  if (!classes.has(named.class_id)) {
    classes.set(named.class_id, {
      id: named.class_id,
      label: named.distinct_label ?? named.label,
      explained: class_id,
      bank,
      concepts: all.map(({ id, name, suggested_name }, at) => ({ id, name, suggested_name, at })),
      photos: [],
    });
  }
  classes.get(named.class_id).photos.push({
    index,
    path,
    probability: named.probability,
    share: byId.map(({ share }) => share),
    score: all.map(({ score }) => score),
    peak: all.map(({ peak_score }) => peak_score),
    top: Math.max(...byId.map(({ score }) => score)),
  });
}

/** A concept over a class's photos: its mean share and score, and how often it scores highest. */
export function strength(photos, at) {
  const mean = (measure) =>
    photos.reduce((sum, photo) => sum + photo[measure][at], 0) / photos.length;
  const leads = photos.filter(({ score, top }) => score[at] > 0 && score[at] === top).length;
  return { share: mean("share"), score: mean("score"), leads };
}

// Rates of photos: in words, and as a chart of the accuracy by class and group.

import { count, h, percent, quiet, table } from "../dom.js";

const MOST_ROWS = 30;

const confidence = ([low, high]) => `95 % CI ${Math.round(100 * low)} to ${percent(high)}`;

export const written = ({ value, count, photos, interval }) => [
  h("strong", percent(value)),
  h("span.quiet.wraps", ` (${count} of ${photos}; ${confidence(interval)})`),
];

/** A bar for a rate, crossed by a line for its interval. */
export function rateBar({ value, interval: [low, high] }, isMarked) {
  const style = { "--part": value, "--low": low, "--high": high };
  const words = `${percent(value)}, ${confidence([low, high])}`;
  return h(`span.track${isMarked ? ".against" : ""}`, { style, role: "img", "aria-label": words });
}

export function accuracyChart(groups) {
  const worstFirst = groups.toSorted((a, b) => a.accuracy.value - b.accuracy.value);
  const shown = groups.length > MOST_ROWS ? worstFirst.slice(0, MOST_ROWS) : groups;
  const row = ({ label, group, accuracy, is_against }) => [
    [h("strong", h("bdi", label), ", "), h("bdi", group), is_against && h("strong", " (against)")],
    rateBar(accuracy, is_against),
    [
      h("strong", percent(accuracy.value)),
      h("span.quiet", ` ${accuracy.count} of ${accuracy.photos}`),
    ],
  ];
  const headings = ["Class and group", "Accuracy, with its 95 % interval", "Right"];
  return h(
    "div.chart",
    table(headings, shown.map(row)),
    shown !== groups &&
      quiet(`These are the worst ${MOST_ROWS} of ${count(groups.length, "group")}.`),
  );
}

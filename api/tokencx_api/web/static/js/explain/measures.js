// The one figure that a concept's card shows: its contribution, or else its share.

import { percent } from "../dom.js";
import { className } from "../parts/names.js";

const ABSENT = "absent";

export function measureOf(explanation, isWeighing) {
  if (explanation.joint_drop !== undefined) return contributions(explanation);
  const { concepts } = explanation;
  const isAgainst = () => false;
  if (isWeighing) {
    const meaning = "Weighing how much each concept mattered…";
    return { sorted: concepts, text: () => "…", part: () => 0, isAgainst, meaning };
  }
  const most = Math.max(...concepts.map(({ share }) => share)) || 1;
  return {
    sorted: concepts.toSorted((a, b) => b.share - a.share),
    text: ({ score, share }) => (score ? percent(share) : ABSENT),
    part: ({ share }) => share / most,
    isAgainst,
    meaning:
      "Each figure is a share of all activation: how strongly the concept shows, not how much it mattered.",
  };
}

function contributions(explanation) {
  const { concepts, versus, joint_drop } = explanation;
  const own = explanation.contributions_to ?? explanation;
  const isRegression = own.probability === null;
  const digits = isRegression
    ? { maximumSignificantDigits: 3 }
    : { minimumFractionDigits: 1, maximumFractionDigits: 1 };
  const written = (value, signDisplay = "exceptZero") =>
    value.toLocaleString("en", { ...digits, signDisplay });
  const sizes = concepts.map(({ contribution }) => Math.abs(contribution));
  const most = Math.max(...sizes, isRegression ? 0 : 1) || 1; // a trifle of a logit fills no bar
  const isSampled = concepts.some(({ contribution_error }) => contribution_error > 0);
  const sampled = isSampled ? " They are sampled, and ± is the standard error." : "";
  const raised = `${isRegression ? "the output" : "the model's logit for"} “${className(own)}”`;
  return {
    sorted: concepts.toSorted((a, b) => b.contribution - a.contribution),
    text({ score, contribution, contribution_error: error }) {
      const doubt = error && Number(written(error, "never")) ? ` ±${written(error, "never")}` : "";
      return score ? written(contribution) + doubt : ABSENT;
    },
    part: ({ contribution }) => Math.abs(contribution) / most,
    isAgainst: ({ contribution }) => contribution < 0,
    meaning: `Each figure is a contribution: how much the concept raises ${raised}${versus ? ` above that for “${className(versus)}”` : ""}. Together they give ${written(joint_drop)}.${sampled}`,
  };
}

// The one figure that a group's card shows: its contribution, or else its share.

import { percent } from "../dom.js";
import { className } from "../parts/names.js";

export function measureOf(explanation, isWeighing) {
  if (explanation.joint_drop !== undefined) return contributions(explanation);
  const isAgainst = () => false;
  if (isWeighing) {
    const meaning = "Measuring how much each concept mattered…";
    return { text: () => "…", part: () => 0, isAgainst, meaning };
  }
  const most = Math.max(...explanation.groups.map(({ share }) => share)) || 1;
  return {
    text: ({ share }) => percent(share),
    part: ({ share }) => share / most,
    isAgainst,
    meaning:
      "Each figure is a share of all activation: how strongly the concept shows, not how much it mattered.",
  };
}

function contributions(explanation) {
  const { concepts, groups, versus, joint_drop } = explanation;
  const own = explanation.contributions_to ?? explanation;
  const isRegression = own.probability === null;
  // `toFixed` rounds the binary value, as the server's sentence does, and `toLocaleString` does not.
  const rounded = (value) => Number(isRegression ? value.toPrecision(3) : value.toFixed(1));
  const digits = (value) => (isRegression ? `${rounded(value)}` : rounded(value).toFixed(1));
  const signed = (value) => `${rounded(value) < 0 ? "" : "+"}${digits(value)}`;
  const sizes = groups.map(({ contribution }) => Math.abs(contribution));
  const most = Math.max(...sizes, isRegression ? 0 : 1) || 1; // a trifle of a logit fills no bar

  /** The estimates are correlated, so a sum of several has no standard error of its own. */
  function errorOf({ concepts: ids }) {
    const error = ids.length === 1 && concepts.find(({ id }) => id === ids[0]).contribution_error;
    return error && rounded(error) ? ` ±${digits(error)}` : "";
  }

  const estimated = groups.some(errorOf) ? " They are estimates, and ± is the standard error." : "";
  const raised = `${isRegression ? "the output" : "the model's logit for"} “${className(own)}”`;
  return {
    text: (group) => signed(group.contribution) + errorOf(group),
    part: ({ contribution }) => Math.abs(contribution) / most,
    isAgainst: ({ contribution }) => contribution < 0,
    meaning: `Each figure is a contribution: how much the concept raises ${raised}${versus ? ` above that for “${className(versus)}”` : ""}. Together they give ${signed(joint_drop)}.${estimated}`,
  };
}

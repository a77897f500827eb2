// What the views share.

import { json } from "./api.js";

export const state = {
  access: {},
  model: null,
  headless: false,
  digest: null, // of the chosen model
  methods: [],
  banks: [], // of the chosen model
  saved: [], // the chosen model's saved concepts
  edition: 0, // rises whenever an answer on the page may have gone stale
};

/** Keeps what was read about `model`, unless another has been chosen meanwhile. */
function keep(model, facts) {
  if (model !== state.model) return;
  for (const [name, value] of Object.entries(facts)) {
    if (JSON.stringify(value) !== JSON.stringify(state[name])) state.edition += 1;
    state[name] = value;
  }
}

export async function loadBanks() {
  const { model } = state;
  keep(model, { banks: (await json(`banks/${model}`)).banks });
}

/** A model may be probed or replaced, and concepts saved, while the page is open. */
export async function loadModel() {
  const { model } = state;
  const [{ models }, { methods }, { concepts }] = await Promise.all(
    ["models", "methods", `concepts/${model}`].map((path) => json(path)),
  );
  const { has_head, digest } = models.find(({ name }) => name === model) ?? {};
  keep(model, { headless: has_head === false, digest, methods, saved: concepts });
}

/** The bank of that name, or else the active one. */
export function findBank(name) {
  return state.banks.find((bank) => bank.name === name) ?? state.banks.find((bank) => bank.active);
}

export const EVERY_CLASS = -1; // the one class of a bank for all photos

export const link = (view, query) => `#${view}?${new URLSearchParams(query)}`;

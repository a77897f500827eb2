// What the views share.

import { json } from "./api.js";

export const state = {
  access: {},
  model: null,
  methods: [],
  banks: [], // of the chosen model
  edition: 0, // rises whenever an answer on the page may have gone stale
};

export async function loadBanks() {
  const { banks } = await json(`banks/${state.model}`);
  if (JSON.stringify(banks) !== JSON.stringify(state.banks)) state.edition += 1;
  state.banks = banks;
}

/** The bank of that name, or else the active one. */
export function findBank(name) {
  return state.banks.find((bank) => bank.name === name) ?? state.banks.find((bank) => bank.active);
}

export const link = (view, query) => `#${view}?${new URLSearchParams(query)}`;

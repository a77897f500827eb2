// A panel's menus: its model, its method and its bank.

import { field, select } from "../dom.js";
import { findBank, state } from "../state.js";
import { costOf, isSlow } from "./asking.js";

/** The method and the bank that a choice comes to, for the model that `facts` describes. */
export function settle(choice, facts) {
  const methods = facts.methods.filter(({ models }) => models.includes(facts.model));
  // A model that is still loading may not be listed yet. The server then tells what it cannot do.
  const method =
    methods.find(({ name }) => name === choice.method) ?? methods[0] ?? facts.methods[0];
  const bank = findBank(choice.bank, facts) ?? findBank(undefined, facts);
  return { methods, method, bank: method.concepts ? bank : undefined };
}

export function settingsMenus({ methods, method, bank }, facts, choosesModel, change) {
  const menu = (name, choices, chosen) =>
    select(choices, chosen, {
      "data-key": name,
      onchange: (event) => change({ [name]: event.target.value }),
    });
  const models = [...new Set([...state.models, facts.model])].map((name) => [name, name]);
  const usable = facts.banks.filter(({ error }) => !error).map(({ name }) => [name, name]);
  const banks = findBank(undefined, facts) ? usable : [["", "none"], ...usable];
  const titles = methods.map((each) => [
    each.name,
    isSlow(each) ? `${each.title} (slow: ${costOf(each)})` : each.title,
  ]);
  return [
    choosesModel && models.length > 1 && field("Second model", menu("model", models, facts.model)),
    field("Method", menu("method", titles, method.name)),
    method.concepts && usable.length > 0 && field("Bank", menu("bank", banks, bank?.name)),
  ];
}

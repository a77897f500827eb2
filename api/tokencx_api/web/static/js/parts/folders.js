// A field for a folder or a table on the server, which offers those that the server may read.

import { json } from "../api.js";
import { fill, h } from "../dom.js";

export const NO_FOLDERS =
  "This server reads no folders. To allow some, set `TOKENCX_IMAGE_ROOTS` where it runs.";

let made = 0;

/** Returns the input. The list of its suggestions is added to the page when it gets the focus. */
export function pathInput(attributes) {
  const list = h("datalist", { id: `paths-${++made}` });
  let listed; // the folder whose entries the list holds

  async function suggest() {
    const under = input.value.trimStart().match(/^.*\//)?.[0] ?? "";
    if (under === listed) return;
    listed = under;
    const { names } = await json("web/folders", { query: { under } }).catch(() => ({ names: [] }));
    if (under !== listed) return;
    fill(
      list,
      names.map((name) => h("option", { value: under + name })),
    );
    document.body.append(list);
  }

  function onfocus() {
    listed = undefined;
    suggest();
  }

  const input = h("input", {
    list: list.id,
    autocomplete: "off",
    onfocus,
    oninput: suggest,
    ...attributes,
  });
  return input;
}

/** A form's values without the spaces around them, and without those that were left blank. */
export const filledIn = (values) =>
  Object.fromEntries(
    Object.entries(values)
      .map(([name, value]) => [name, value.trim()])
      .filter(([, value]) => value !== ""),
  );

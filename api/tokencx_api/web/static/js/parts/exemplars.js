// Strips of exemplar crops, and the whole photo behind a crop.

import { json } from "../api.js";
import { h, openDialog, quiet } from "../dom.js";
import { link, state } from "../state.js";
import { overlay } from "./layers.js";
import { picture } from "./pictures.js";

/** Gives a strip for each concept, and a remark on where the crops come from or how to get them. */
export async function loadExemplars(model, classId, query, signal) {
  const { exemplars, sources } = await json(`banks/${model}/classes/${classId}/exemplars`, {
    query,
    signal,
  });
  const pictured = exemplars.filter((exemplar) => exemplar.crop_url);
  let remark = null;
  if (!pictured.length) {
    const how = h(
      "a",
      { href: link("audit", { model, task: "explain" }) },
      "Explain some of your photos",
    );
    remark = h(
      "p.quiet",
      "This bank has no exemplar pictures of the class",
      state.access.admin
        ? [" yet. ", how, ", and one click makes them its exemplars."]
        : " that your key may see.",
    );
  } else if (pictured[0].source === "index") {
    remark = quiet(
      "The exemplars come from your own photos, not those that the bank was built on.",
    );
  }
  const of = (concept) => pictured.filter((exemplar) => exemplar.concept === concept);
  const hasPictures = (concept) => of(concept).length > 0;
  const strip = (concept) => {
    if (hasPictures(concept)) return h("div.strip", of(concept).map(cropButton));
    return pictured.length ? quiet("No photo with a crop shows this concept.") : null;
  };
  return { strip, hasPictures, remark, sources, source: pictured[0]?.source };
}

function cropButton(exemplar) {
  const label = `Exemplar ${exemplar.rank}: ${exemplar.rel_path}`;
  return h(
    "button.crop",
    { title: label, onclick: () => showPhoto(exemplar), "data-key": exemplar.crop_url },
    picture(exemplar.crop_url, label),
  );
}

function showPhoto({ rel_path, photo_url, box, width, height, activation, concept }) {
  const [x0, y0, x1, y1] = box ?? [];
  const inset =
    box &&
    [y0 / height, 1 - x1 / width, 1 - y1 / height, x0 / width]
      .map((part) => `${100 * part}%`)
      .join(" ");
  openDialog(
    rel_path,
    overlay(picture(photo_url, "The whole photo"), box && h("span.box", { style: { inset } })),
    h("p.quiet", `Concept ${concept} reaches ${activation.toFixed(2)} here.`),
  );
}

// A job's photos. A file that has changed since gets a warning, and not the old file's map.

import { h, openDialog, percent } from "../dom.js";
import { paged } from "../parts/concepts.js";
import { overlay } from "../parts/maps.js";
import { picture } from "../parts/pictures.js";

const PAGE = 16;
const WEIGHT = { minimumFractionDigits: 1, maximumFractionDigits: 1, signDisplay: "exceptZero" };

/** `layer`, if given, is called for what lies over the photo. */
export function jobPhoto(job, index, size, layer) {
  const warn = (words) => frame.append(h("span.note.warning", words));
  function onFetched(hasChanged) {
    if (hasChanged) warn("This file has changed since the job.");
    else
      layer?.().then(
        (drawn) => frame.append(drawn),
        (error) => warn(error.message),
      );
  }
  const path = `jobs/${job.id}/images/${index}?size=${size}`;
  const frame = overlay(picture(path, layer ? "" : "The photo", onFetched));
  return frame;
}

export const photoTile = (frame, path, words, onclick) =>
  h(
    "button.tile",
    { onclick },
    h("span.frame", frame),
    h(
      "bdi.path",
      path.split(/(?<=\/)/).map((part) => [part, h("wbr")]),
    ),
    h("span.quiet", words),
  );

export const auditFile = (job, name) => `jobs/${job.id}/audit/files/${name}`;

/** An audit's photos. With `suspects` they are errors, and each tells what pulled it. */
export function auditedTiles(job, photos, suspects) {
  function pull({ concepts, name, contribution, suspect }) {
    const own = name ?? `${concepts.length > 1 ? "concepts" : "concept"} ${concepts.join(", ")}`;
    const weight = contribution?.toLocaleString("en", WEIGHT);
    const facts = [weight, suspect !== null && `a ${suspects[suspect].strength} suspect`];
    return facts.some(Boolean) ? `${own} (${facts.filter(Boolean).join(", ")})` : own;
  }

  function tile({ index, path, label, predicted, probability, correct, pulled_by, picture: file }) {
    const taken = `${correct === false ? `${label}, taken for ` : ""}${predicted}`;
    const said = `${taken} (${percent(probability)}).`;
    const pulls = suspects ? pulled_by.map(pull) : [];
    const words = (most) =>
      pulls.length ? `${said} Pulled by ${pulls.slice(0, most).join("; ")}.` : said;
    const outlined = () => suspects && file && overlay(picture(auditFile(job, file), ""));
    const enlarge = () =>
      openDialog(
        path,
        h("div.figures", jobPhoto(job, index, 800), outlined()),
        h("p.quiet", words()),
      );
    return photoTile(outlined() || jobPhoto(job, index, 320), path, words(1), enlarge);
  }
  const grid = h("div.gallery");
  return h("div.stack", grid, paged(grid, photos, tile, PAGE, "Show more photos"));
}

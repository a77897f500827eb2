// A job's photos. A file that has changed since gets a warning, and not the old file's map.

import { h, openDialog, percent, unfolding } from "../dom.js";
import { paged } from "../parts/concepts.js";
import { overlay } from "../parts/layers.js";
import { numbered } from "../parts/names.js";
import { picture } from "../parts/pictures.js";

const PAGE = 16;
const WEIGHT = { minimumFractionDigits: 1, maximumFractionDigits: 1, signDisplay: "exceptZero" };

/** `layer`, if given, is called with the size, and gives what lies over the photo. */
export function jobPhoto(job, index, size, layer) {
  const warn = (words) => frame.append(h("span.note.warning", words));
  function onFetched(hasChanged) {
    if (hasChanged) warn("This file has changed since the job.");
    else
      layer?.(size).then(
        (drawn) => frame.append(drawn),
        (error) => warn(error.message),
      );
  }
  const path = `jobs/${job.id}/images/${index}?size=${size}`;
  const frame = overlay(picture(path, layer ? "" : "The photo", { onFetched }));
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

export function cropStrip(job, crops) {
  const crop = (file, at) => h("span.crop.fixed", picture(auditFile(job, file), `Crop ${at + 1}`));
  return h("div.strip", crops.map(crop));
}

/** Pictures that the audit stored of some photos of `set`. A click opens the whole photo. */
export function examplePictures(job, set, examples, captionOf) {
  function button(example) {
    const { path, picture: file } = example;
    function onclick() {
      const photo = set.photos.find((each) => each.path === path);
      const whole = photo ? jobPhoto(job, photo.index, 800) : overlay(stored());
      openDialog(path, whole, captionOf && h("p", captionOf(example)));
    }
    const stored = () => picture(auditFile(job, file), path);
    const crop = h("button.crop", { title: path, onclick }, stored());
    return captionOf ? h("figure", crop, h("figcaption", captionOf(example))) : crop;
  }
  return h(`div.examples${captionOf ? ".captioned" : ""}`, examples.map(button));
}

/** A folded gallery of some photos of `set`. */
export function photosByPath(job, set, paths, title) {
  if (!paths.length) return null;
  return unfolding(`${title} (${paths.length})`, () => {
    const byPath = new Map(set.photos.map((photo) => [photo.path, photo]));
    return auditedTiles(job, paths.map((path) => byPath.get(path)).filter(Boolean));
  });
}

/** An audit's photos. With the `audit` they are errors, and each tells what pulled it. */
export function auditedTiles(job, photos, audit) {
  function pull({ concepts, name, contribution, suspect }) {
    const weight = contribution?.toLocaleString("en", WEIGHT);
    const facts = [
      name,
      weight && `${weight} logits`,
      suspect !== null && `suspect ${suspect + 1}`,
    ];
    const said = facts.filter(Boolean).join(", ");
    return numbered(concepts) + (said && ` (${said})`);
  }

  function tile(photo) {
    const { index, path, label, predicted, probability, correct, cross_fitted } = photo;
    const taken = `${correct === false ? `${label}, taken for ` : ""}${predicted}`;
    const differs = cross_fitted && cross_fitted !== predicted;
    const said = `${taken} (${percent(probability)}).${differs ? ` The cross-validated prediction is ${cross_fitted}.` : ""}`;
    const pulls = audit ? photo.pulled_by.map(pull) : [];
    const against = (audit ? photo.against_slices : [])
      .filter((at) => audit.slices[at].strength !== "weak")
      .map((at) => ` It goes against slice ${at + 1}.`);
    const words = (most) => [
      said,
      pulls.length > 0 && ` Pulled by ${pulls.slice(0, most).join("; ")}.`,
      against,
    ];
    const outlined = () =>
      audit && photo.picture && overlay(picture(auditFile(job, photo.picture), ""));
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

// A job's photos. A file that has changed since gets a warning, and not the old file's map.

import { h } from "../dom.js";
import { overlay } from "../parts/maps.js";
import { picture } from "../parts/pictures.js";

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
    h("bdi.path", path),
    h("span.quiet", words),
  );

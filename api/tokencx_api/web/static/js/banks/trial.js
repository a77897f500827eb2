// A class's concepts on photos that the user chooses, for a bank that has no exemplar pictures.

import { blob, json } from "../api.js";
import { field, fill, h, latest, openDialog, quiet } from "../dom.js";
import { layerOf, overlay } from "../parts/layers.js";

const MOST_PHOTOS = 10;

/** `onTried` gets a function that gives a concept's maps on the photos, or null if none shows it. */
export function trialOffer(bank, classId, onTried) {
  const status = h("div", { "aria-live": "polite" });
  const query = { model: bank.model, bank: bank.name, target: bank.for_all ? null : classId };
  const tried = [];

  function mapsOf(id) {
    const scoreIn = ({ answer }) => answer.explanations[0].concepts.find((c) => c.id === id).score;
    function map(photo) {
      const alt = `Concept ${id} in ${photo.name}`;
      const frame = (side) =>
        overlay(
          h("img", { src: photo.preview, alt }),
          layerOf(photo.answer, { show: "concept", index: id, side }),
        );
      const onclick = () => openDialog(alt, frame(960));
      const score = h("span.quiet", `score ${scoreIn(photo).toFixed(2)}`);
      return h("button.tile", { onclick }, h("span.frame", frame(320)), score);
    }
    const showing = tried.filter(scoreIn).sort((a, b) => scoreIn(b) - scoreIn(a));
    return showing.length ? h("div.gallery", showing.map(map)) : null;
  }

  const explain = latest(status, async (signal) => {
    const files = [...input.files];
    for (const { preview } of tried.splice(0)) URL.revokeObjectURL(preview);
    for (const file of files.slice(0, MOST_PHOTOS)) {
      fill(status, quiet(`Explaining ${file.name}…`));
      const preview = URL.createObjectURL(await blob("web/preview", { file, signal }));
      const answer = await json("explain", { query, file, signal });
      tried.push({ name: file.name, preview, answer });
    }
    fill(status, files.length > MOST_PHOTOS && quiet(`These are the first ${MOST_PHOTOS} photos.`));
    if (files.length) onTried(mapsOf);
  });
  const input = h("input", { type: "file", multiple: true, onchange: () => explain() });
  return [field("To check a name, choose some of your own photos of this class", input), status];
}

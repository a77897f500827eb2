// An answer for people: its sentence, one overlay of its concepts, and a card for each group.

import { fill, h, note, percent, quiet } from "../dom.js";
import { isCropped, layerOf, overlay, replaceLayer } from "../parts/layers.js";
import { className, conceptColour } from "../parts/names.js";
import { EVERY_CLASS } from "../state.js";
import { groupCards, savedCards } from "./cards.js";

const PRESENT = 0.5; // the probability above which a sigmoid predicts a class

/** The parts of a panel that show an answer. `show` takes the same answer with contributions. */
export function resultParts(answer, context) {
  const over = (alt, layer) => overlay(h("img", { src: context.preview, alt }), layer);
  const [{ class_id, groups }] = answer.explanations;
  const [sentence, caution, measure] = [h("div.sentence"), h("div"), h("span.quiet")];
  const lead = groups.length > 0 && over("Concepts");
  const cards = groupCards(over, context);
  let drawn; // the answer that the overlay shows

  function show(newer, isWeighing) {
    const [explanation] = newer.explanations;
    fill(sentence, sentenceOf(newer));
    fill(caution, explanation.saliency_note && note(explanation.saliency_note));
    fill(measure, `tinted by ${explanation.joint_drop === undefined ? "share" : "contribution"}`);
    if (!lead) return;
    if (newer !== drawn) replaceLayer(lead, layerOf(newer, { show: "overview" }));
    drawn = newer;
    cards.show(newer, isWeighing);
  }

  const figure = (title, frame, words) =>
    h("figure", frame, h("figcaption", h("strong", title), " ", words));
  const origin = `where the ${class_id === EVERY_CLASS ? "leading concepts lie" : "evidence lies"}`;
  const overview = h(
    "div.stack.overview",
    h(
      `div.figures${lead ? ".led" : ""}`,
      lead && figure("Concepts", lead, measure),
      h(
        "div.stack",
        figure(
          "Saliency",
          over("Saliency", layerOf(answer, { show: "saliency" })),
          h("span.quiet", lead ? origin : context.method.description),
        ),
        caution,
      ),
    ),
    isCropped(answer) &&
      h("p.quiet.cropped", "The model crops: it did not see the pale parts of the photo."),
  );
  return { sentence, overview, saved: savedCards(answer, over), cards: cards.element, show };
}

function sentenceOf(answer) {
  const [{ summary_parts: parts }] = answer.explanations;
  const underline = (id) => ({ "--colour": conceptColour(id) });
  const marked = ({ text, concepts: [id], suggested }) =>
    id === undefined
      ? text
      : h(`bdi.thing${suggested ? ".suggested" : ""}`, { style: underline(id) }, text);
  const remarks = [
    unlessPredicted(answer),
    parts.some(({ suggested }) => suggested) &&
      "A word in italics is model-labelled: it says what the region shows in this photo.",
  ].filter(Boolean);
  return [h("h2", parts.map(marked)), remarks.length > 0 && quiet(remarks.join(" "))];
}

/** Keeps the evidence for a class that the model did not choose from reading as its prediction. */
function unlessPredicted({ explanations: [explanation], predictions: [top], activation }) {
  const { class_id, probability } = explanation.contributions_to ?? explanation;
  if (!top || probability === null) return null;
  if (activation === "sigmoid") {
    const words = `The model does not predict this class, which has ${percent(probability, 1)}.`;
    return probability <= PRESENT && words;
  }
  return top.class_id !== class_id && `The model predicts ${className(top)}, and not this class.`;
}

// Photos come by drop, paste, the file picker or a sample.

import { blob } from "../api.js";
import { fill, h, latest } from "../dom.js";

const SAMPLES = [
  ["french-horn.jpg", "French horn"],
  ["cat.jpg", "Cat"],
  ["espresso.jpg", "Espresso"],
];

/** The address of the photo as the server reads it. It is fetched once. */
export async function previewOf(photo, signal) {
  photo.preview ??= URL.createObjectURL(await blob("web/preview", { file: photo.file, signal }));
  return photo.preview;
}

export function photoPicker(onChoose) {
  const photos = [];
  const [list, problems] = [h("div.row.photos"), h("div")];

  function choose(chosen) {
    const chip = (photo, at) =>
      h(
        "button.chip",
        { "aria-pressed": photo === chosen, "data-key": at, onclick: () => choose(photo) },
        h("bdi", photo.file.name),
      );
    fill(list, photos.length > 1 && photos.map(chip));
    fill(problems);
    onChoose(chosen);
  }

  function add(files) {
    if (!files.length || !element.isConnected) return;
    photos.push(...[...files].map((file) => ({ file })));
    choose(photos.at(-files.length));
  }

  const addSample = latest(problems, async (signal, name) => {
    const known = photos.find(({ file }) => file.name === name);
    if (known) choose(known);
    else add([new File([await blob(`static/samples/${name}`, { signal })], name)]);
  });

  const input = h("input", { type: "file", multiple: true, hidden: true });
  input.addEventListener("change", () => {
    add(input.files);
    input.value = "";
  });
  const sample = ([name, label]) =>
    h(
      "button.sample",
      { onclick: () => addSample(name) },
      h("img", { src: `static/samples/${name}`, alt: "" }),
      label,
    );
  const element = h(
    "section.drop",
    { "aria-label": "Photos" },
    h(
      "div.intro",
      h("h2", "See why the model chose a class"),
      h("p.quiet", "Which concepts it saw in your photo, where, and how strongly."),
    ),
    h(
      "div.row",
      h("button.primary", { onclick: () => input.click() }, "Choose photos"),
      h("span.quiet", "or drop or paste them"),
      input,
    ),
    h("div.row.samples", SAMPLES.map(sample)),
    list,
    problems,
  );

  addEventListener("paste", (event) => add(event.clipboardData.files));
  addEventListener("dragover", (event) => {
    if (!element.isConnected) return;
    event.preventDefault();
    element.classList.add("over");
  });
  addEventListener("dragleave", () => element.classList.remove("over"));
  addEventListener("drop", (event) => {
    if (!element.isConnected) return;
    event.preventDefault();
    element.classList.remove("over");
    add(event.dataTransfer.files);
  });
  return element;
}

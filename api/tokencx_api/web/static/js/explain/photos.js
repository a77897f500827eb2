// Photos come by drop, paste, the file picker or a sample.

import { blob } from "../api.js";
import { failure, fill, h, latest } from "../dom.js";

const SAMPLES = [
  ["french-horn.jpg", "French horn"],
  ["cat.jpg", "Cat"],
  ["espresso.jpg", "Espresso"],
];

const NO_FILE =
  "That was an address or some text, which the page does not fetch. Save the photo, and drop the file.";

/** The address of the photo as the server reads it. It is fetched once. */
export async function previewOf(photo, signal) {
  photo.preview ??= URL.createObjectURL(await blob("web/preview", { file: photo.file, signal }));
  return photo.preview;
}

/** Why a file cannot be sent, if it cannot. A folder looks like a file until it is read. */
async function flawOf(file, isFolder) {
  if (isFolder) return `${file.name} is a folder. Drop the photos in it, or give it to Audit.`;
  if (file.type.startsWith("video/"))
    return `${file.name} is a video. Save one of its frames as a photo, and choose that.`;
  if (!file.size) return `${file.name} is empty.`;
  return file
    .slice(0, 1)
    .arrayBuffer()
    .then(
      () => null,
      () => `${file.name} is a folder, or cannot be read.`,
    );
}

/** `onChoose` gets a photo, or nothing once the last one is removed. */
export function photoPicker(onChoose) {
  const photos = [];
  const [list, problems] = [h("div.row.photos"), h("div.stack.photos")];
  let chosen;

  function chip(photo, at) {
    const { name } = photo.file;
    const title = photo.sample ? `${name} (sample)` : name;
    const removal = { "aria-label": `Remove ${title}`, onclick: () => remove(at) };
    return h(
      "span.chip",
      h(
        "button",
        { "aria-pressed": photo === chosen, "data-key": at, onclick: () => choose(photo) },
        h("bdi", title),
      ),
      h("button", { ...removal, "data-key": `remove ${at}` }, "×"),
    );
  }

  function choose(photo) {
    chosen = photo;
    fill(list, photos.map(chip));
    fill(problems);
    onChoose(chosen);
  }

  function remove(at) {
    const [gone] = photos.splice(at, 1);
    if (gone === chosen) choose(photos[at] ?? photos.at(-1));
    else fill(list, photos.map(chip));
    URL.revokeObjectURL(gone.preview);
  }

  const add = latest(problems, async (_, given, folders = []) => {
    const files = [...given];
    if (!files.length || !element.isConnected) return;
    const flaws = await Promise.all(files.map((file) => flawOf(file, folders.includes(file.name))));
    const added = files.filter((_, at) => !flaws[at]).map((file) => ({ file }));
    photos.push(...added);
    if (added.length) choose(added[0]);
    fill(problems, flaws.filter(Boolean).map(failure));
  });

  const addSample = latest(problems, async (signal, name) => {
    const sample = `static/samples/${name}`;
    const known = () => photos.find((photo) => photo.sample === sample);
    if (!known()) photos.push({ sample, file: new File([await blob(sample, { signal })], name) });
    choose(known());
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
      h("p.quiet", "Which concepts it saw in your photo, where, and how much each mattered."),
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
    const entries = [...event.dataTransfer.items].map((item) => item.webkitGetAsEntry());
    const folders = entries.filter((entry) => entry?.isDirectory).map(({ name }) => name);
    if (event.dataTransfer.files.length) add(event.dataTransfer.files, folders);
    else fill(problems, failure(NO_FILE));
  });
  return element;
}

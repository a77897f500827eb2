// The same request as a file, or as a curl call.

import { address, blob } from "../api.js";
import { field, fill, h, latest, quiet, save, select } from "../dom.js";
import { EVERY_CLASS, state } from "../state.js";
import { regionChooser } from "./regions.js";

const FORMATS = [
  ["png", "Picture (PNG)"],
  ["json", "JSON"],
  ["label_studio", "Label Studio"],
  ["coco", "COCO"],
  ["labelme", "LabelMe"],
  ["cvat", "CVAT"],
];
const ENDINGS = { png: "tokencx.png", json: "tokencx.json", cvat: "cvat.xml" };
const TOO_SLOW =
  "This method takes longer than the server lets a request wait, so only its JSON can be downloaded. For the other formats, raise `TOKENCX_REQUEST_TIMEOUT` there.";

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const slug = ({ class_id, label }) =>
  [class_id, ...(label.slice(0, 30).match(/[\p{L}\p{N}]+/gu) ?? [])].join("-");

/** It keeps its choices. `aim` gives it the photo, the request and its answer. */
export function exportBar() {
  const output = h("div.stack", { "aria-live": "polite" });
  const format = select(FORMATS, "png", { onchange: update });
  const regions = regionChooser(() => fill(output));
  let photo;
  let query;
  let answer;
  let aimed;
  let isWeighed; // whether a request with contributions has been answered in time

  const isLabeling = () => !["png", "json"].includes(format.value);
  const isFromJob = () => answer.index !== undefined;
  const isForAll = () => answer.explanations[0].class_id === EVERY_CLASS;

  function update() {
    regions.aim(aimed, isLabeling());
    fill(output, isFromJob() && quiet(TOO_SLOW));
  }

  /** It names the class and the bank or method, so that two panels' files differ. */
  function target() {
    const [explanation] = answer.explanations;
    const classes = isForAll() ? [] : [explanation, explanation.versus].filter(Boolean);
    const parts = [
      photo.file.name.replace(/\.[^.]*$/, ""),
      classes.map(slug).join("-vs-"),
      query.bank ?? query.method,
      ENDINGS[format.value] ?? `${format.value}.json`,
    ];
    return parts.filter(Boolean).join(".");
  }

  function options() {
    if (!isLabeling()) return { ...query, format: format.value, contributions: isWeighed || null };
    return { ...query, ...regions.options(), format: format.value, file_name: photo.file.name };
  }

  const download = latest(output, async (signal) => {
    const name = target();
    const { index, path, ...plain } = answer; // a job's result has those two
    fill(output, quiet("Preparing the file…"));
    if (isFromJob()) save(new Blob([JSON.stringify(plain)]), name);
    else save(await blob("explain", { query: options(), file: photo.file, signal }), name);
    fill(output, isFromJob() && quiet(TOO_SLOW));
  });

  async function copy() {
    const curl = "curl --fail --silent --show-error"; // or it would save an error as the file
    // biome-ignore lint/suspicious/noTemplateCurlyInString: it is the shell's
    const key = state.access.keys ? ' -H "Authorization: Bearer ${TOKENCX_API_KEY:?}"' : "";
    const source = photo.sample ? `${curl} ${quoted(address(photo.sample).href)} | ` : "";
    const body = photo.sample ? "@-" : quoted(`@./${photo.file.name}`);
    const call = `${source}${curl}${key} --data-binary ${body} ${quoted(address("explain", options()).href)} -o ${quoted(`./${target()}`)}`;
    // A page on plain HTTP has no clipboard, except on localhost.
    const isCopied = await navigator.clipboard?.writeText(call).then(
      () => true,
      () => false,
    );
    const hints = [
      isCopied ? "Copied." : "Copy this.",
      !photo.sample && "Run it in the photo's folder.",
      key && "It reads your key from `TOKENCX_API_KEY`.",
    ];
    fill(output, quiet(hints.filter(Boolean).join(" ")), h("pre", call));
  }

  function aim(given) {
    aimed = given;
    ({ photo, query, answer } = aimed);
    isWeighed = false;
    element.disabled = false;
    // An answer that took a job cannot be asked for again in another format.
    for (const option of format.options) option.disabled = isFromJob() && option.value !== "json";
    if (isFromJob()) format.value = "json";
    copier.hidden = isFromJob();
    update();
  }

  /** While another answer loads, the old one must not be saved in its place. */
  function suspend() {
    element.disabled = true;
  }

  function setWeighed(value) {
    isWeighed = value;
  }

  const copier = h("button", { onclick: copy }, "Copy curl call");
  const element = h(
    "fieldset.stack.exports",
    h(
      "div.row.ends",
      field("Format", format),
      h("button", { onclick: download }, "Download"),
      copier,
    ),
    regions.element,
    output,
  );
  return { element, aim, suspend, setWeighed };
}

// The same request as a file, or as a curl call.

import { address, blob } from "../api.js";
import { field, fill, h, latest, quiet, save, select } from "../dom.js";
import { EVERY_CLASS, state } from "../state.js";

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
  const regions = select([
    ["object", "One for the class"],
    ["concepts", "One for each concept"],
  ]);
  const shape = select([
    ["mask", "Mask"],
    ["polygon", "Polygon"],
    ["box", "Box"],
  ]);
  const regionsField = field("Regions", regions);
  const labeling = h("div.row", regionsField, field("Shape", shape));
  let photo;
  let query;
  let answer;

  const isLabeling = () => !["png", "json"].includes(format.value);
  const isForAll = () => answer.explanations[0].class_id === EVERY_CLASS;

  function update() {
    labeling.hidden = !isLabeling();
    regionsField.hidden = isForAll() || !answer.explanations[0].concepts.length;
    fill(output);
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
    const isWeighed = answer.explanations[0].joint_drop !== undefined;
    if (!isLabeling()) return { ...query, format: format.value, contributions: isWeighed || null };
    const only = isForAll() ? "concepts" : "object";
    return {
      ...query,
      format: format.value,
      regions: regionsField.hidden ? only : regions.value,
      shape: shape.value,
      file_name: photo.file.name,
    };
  }

  const download = latest(output, async (signal) => {
    const name = target();
    const { index, path, ...plain } = answer; // a job's result has those two
    fill(output, quiet("Preparing the file…"));
    if (index === undefined)
      save(await blob("explain", { query: options(), file: photo.file, signal }), name);
    else if (format.value === "json") save(new Blob([JSON.stringify(plain)]), name);
    else throw new Error(TOO_SLOW);
    fill(output);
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

  function aim(...given) {
    [photo, query, answer] = given;
    update();
  }

  const element = h(
    "div.stack.exports",
    h(
      "div.row.ends",
      field("Format", format),
      labeling,
      h("button", { onclick: download }, "Download"),
      h("button", { onclick: copy }, "Copy curl call"),
    ),
    output,
  );
  return { element, aim };
}

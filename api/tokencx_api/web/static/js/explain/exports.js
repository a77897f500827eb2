// The same request as a file, or as a curl call.

import { address, blob } from "../api.js";
import { field, fill, h, latest, select } from "../dom.js";
import { state } from "../state.js";

const FORMATS = [
  ["png", "Picture (PNG)"],
  ["json", "JSON"],
  ["label_studio", "Label Studio"],
  ["coco", "COCO"],
  ["labelme", "LabelMe"],
  ["cvat", "CVAT"],
];
const ENDINGS = { png: "tokencx.png", json: "tokencx.json", cvat: "cvat.xml" };

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export function exportBar(file, query, isForAll) {
  const output = h("div", { "aria-live": "polite" });
  const format = select(FORMATS, "png", {
    onchange: () => {
      labeling.hidden = !isLabeling();
    },
  });
  const regions = select([
    ["object", "One for the class"],
    ["concepts", "One for each concept"],
  ]);
  const shape = select([
    ["mask", "Mask"],
    ["polygon", "Polygon"],
    ["box", "Box"],
  ]);
  const labeling = h(
    "div.row",
    { hidden: true },
    !isForAll && field("Regions", regions),
    field("Shape", shape),
  );

  const isLabeling = () => !["png", "json"].includes(format.value);
  const target = () =>
    `${file.name.replace(/\.[^.]*$/, "")}.${ENDINGS[format.value] ?? `${format.value}.json`}`;
  const options = () => ({
    ...query,
    format: format.value,
    ...(isLabeling() && {
      regions: isForAll ? "concepts" : regions.value,
      shape: shape.value,
      file_name: file.name,
    }),
  });

  const download = latest(output, async (signal) => {
    const name = target();
    fill(output, h("p.quiet", "Preparing the file…"));
    const href = URL.createObjectURL(await blob("explain", { query: options(), file, signal }));
    h("a", { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
    fill(output);
  });

  async function copy() {
    const key = state.access.keys ? ' -H "Authorization: Bearer $TOKENCX_API_KEY"' : "";
    const call = `curl${key} --data-binary ${quoted(`@./${file.name}`)} ${quoted(address("explain", options()).href)} -o ${quoted(`./${target()}`)}`;
    // A page on plain HTTP has no clipboard, except on localhost.
    const isCopied = await navigator.clipboard?.writeText(call).then(
      () => true,
      () => false,
    );
    fill(
      output,
      h(
        "p.quiet",
        isCopied
          ? "Copied. Run it in the photo's folder."
          : "Copy this, and run it in the photo's folder.",
      ),
      h("pre", call),
    );
  }

  return h(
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
}

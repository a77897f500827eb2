// An <img> cannot send the key, so pictures are fetched, once they are nearly in view.

import { blob } from "../api.js";
import { h } from "../dom.js";

const loaders = new WeakMap();
const watcher = new IntersectionObserver(
  (entries) => {
    for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
      watcher.unobserve(target);
      loaders.get(target)();
    }
  },
  { rootMargin: "1000px" },
);

export function picture(path, alt) {
  const image = h("img", { alt, onload: () => URL.revokeObjectURL(image.src) });
  loaders.set(image, async () => {
    try {
      image.src = URL.createObjectURL(await blob(path));
    } catch (error) {
      image.replaceWith(h("span.missing", { title: error.message }, error.message));
    }
  });
  watcher.observe(image);
  return image;
}

// An <img> cannot send the key, so pictures are fetched, once they are nearly in view.

import { request } from "../api.js";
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

const read = async (response) => [await response.blob(), response.headers.has("X-Photo-Changed")];

/**
 * `options.request` holds more options of the request. `options.onFetched` hears whether a job's
 * photo has changed since the job was given it.
 */
export function picture(path, alt, options = {}) {
  const image = h("img", { alt, onload: () => URL.revokeObjectURL(image.src) });
  loaders.set(image, async () => {
    try {
      const [content, hasChanged] = await request(path, options.request, read);
      image.src = URL.createObjectURL(content);
      options.onFetched?.(hasChanged);
    } catch (error) {
      image.replaceWith(h("span.missing", { title: error.message }, error.message));
    }
  });
  watcher.observe(image);
  return image;
}

"""The memory that each labeling format needs for a 50-megapixel photo.

    python -m benchmarks speed.regions

Each case runs in a new process, and reports how far its peak resident memory rose. The yardstick
is the plain way: upsample the map to the photo's size, and compare it with the threshold.
"""

import multiprocessing
import resource
import sys
import time

import numpy as np

from tokencx_core.exports import pictures
from tokencx_core.exports.formats import FORMATS
from tokencx_core.regions import Labeled, find_regions
from tokencx_core.regions.refined import encode_outline
from tokencx_core.schemas.answer import Concept, ExplainAnswer, Explanation, ImageSize, Outline
from tokencx_core.schemas.options import RegionOptions

WIDTH, HEIGHT = 8660, 5774
OUTLINE = 627, 418
PLAIN = "plain upsampling"


def peak_mb() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def measure(name: str, options: RegionOptions, side: int) -> tuple[float, float]:
    """Noise is the worst case: its region spans the photo, with the longest border."""
    random = np.random.default_rng(0)
    values, ragged = (
        random.random((side, side)),
        pictures.upsample(random.random((56, 56)), OUTLINE),
    )
    found = Explanation.model_construct(
        class_id=0,
        synset="n01440764",
        label="tench",
        probability=1.0,
        saliency=values,
        concepts=[
            Concept.model_construct(
                id=k, name=None, score=1, share=0, heatmap=np.roll(values, k, 0)
            )
            for k in range(6)
        ],
        outline=Outline(method="edges", png=encode_outline((ragged * 255).astype(np.uint8))),
    )
    size = ImageSize(width=WIDTH, height=HEIGHT)
    answer = ExplainAnswer.model_construct(
        model="", method="", image=size, view=(0, 0, WIDTH, HEIGHT), explanations=[found]
    )
    before, start = peak_mb(), time.process_time()
    if name == PLAIN:
        assert (pictures.upsample(values, (WIDTH, HEIGHT)) >= 0.4).any()
    elif export := FORMATS[name].export:
        export([Labeled("a.jpg", answer, find_regions(answer, options))], options.shape)
    return peak_mb() - before, time.process_time() - start


def main() -> None:
    cases = [(name, "mask") for name, chosen in FORMATS.items() if chosen.export]
    ways = [(14, "none", "object"), (224, "none", "object")]
    ways += [(14, "edges", "object"), (14, "edges", "concepts")]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        plain, _ = pool.apply(measure, (PLAIN, RegionOptions(), 14))
        print(f"A photo of {WIDTH} x {HEIGHT}; {PLAIN} takes {plain:.0f} MB")
        for side, refine, regions in ways:
            print(f"A map of {side} x {side}, refine={refine}, regions={regions}")
            for name, shape in [*cases, ("coco", "polygon")]:
                options = RegionOptions(refine=refine, regions=regions, shape=shape, threshold=0.4)
                mb, seconds = pool.apply(measure, (name, options, side))
                print(f"  {name:17}{shape:8}{mb:5.0f} MB {mb / plain:5.0%} {seconds:6.2f} s of CPU")


if __name__ == "__main__":
    main()

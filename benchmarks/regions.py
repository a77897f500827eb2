"""The memory that each labeling format needs for a 50-megapixel photo.

    python -m benchmarks.regions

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
from tokencx_core.regions import Labeled, Region, threshold_map
from tokencx_core.schemas import ExplainAnswer, Explanation, ImageSize

WIDTH, HEIGHT = 8660, 5774
PLAIN = "plain upsampling"


def peak_mb() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def measure(name: str, shape: str, side: int) -> tuple[float, float]:
    """Noise is the worst case: its region spans the photo, with the longest outline."""
    values = np.random.default_rng(0).random((side, side))
    found = Explanation.model_construct(
        class_id=0, synset="n01440764", label="tench", probability=1.0
    )
    size = ImageSize(width=WIDTH, height=HEIGHT)
    answer = ExplainAnswer.model_construct(model="", method="", image=size, explanations=[found])
    before, start = peak_mb(), time.process_time()
    if name == PLAIN:
        assert (pictures.upsample(values, (WIDTH, HEIGHT)) >= 0.4).any()
    elif export := FORMATS[name].export:
        mask = threshold_map(values, WIDTH, HEIGHT, 0.4).without_pieces_under(WIDTH * HEIGHT / 200)
        export([Labeled("a.jpg", answer, [Region("tench", mask, (0, 0), found, None)])], shape)
    return peak_mb() - before, time.process_time() - start


def main() -> None:
    cases = [(name, "mask") for name, chosen in FORMATS.items() if chosen.export]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for side in (14, 224):
            print(f"A map of {side} x {side}, a photo of {WIDTH} x {HEIGHT}")
            plain = None
            for name, shape in [(PLAIN, "mask"), *cases, ("coco", "polygon")]:
                mb, seconds = pool.apply(measure, (name, shape, side))
                plain = plain or mb
                print(f"  {name:17}{shape:8}{mb:5.0f} MB {mb / plain:5.0%} {seconds:6.2f} s of CPU")


if __name__ == "__main__":
    main()

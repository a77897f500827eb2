"""How much faster a 12-megapixel JPEG becomes a model's input when it is decoded at reduced size.

    python -m benchmarks speed.decoding FOLDER

Each test file is a mosaic of the folder's photos at their own resolution, so that it has a
camera's detail in every pixel; one enlarged photo would be smooth and too easy.
"""

import argparse
import io
import random
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from tokencx_core.catalog import BUILT_IN
from tokencx_core.datasets import list_photos
from tokencx_core.images import decode, model_input, read_photo
from tokencx_core.tasks import Pixels

SPEC = BUILT_IN["vit_b16_orig"]
SIZE = SPEC.input_size
WIDTH, HEIGHT, COLUMNS, ROWS = 4032, 3024, 9, 9
NO_LIMIT = 10**9


def large_jpegs(folder: Path, count: int, quality: int) -> Iterator[bytes]:
    paths, choose = [entry.path for entry in list_photos(folder).entries], random.Random(0).choice
    tile = WIDTH // COLUMNS, HEIGHT // ROWS
    for _ in range(count):
        mosaic = Image.new("RGB", (WIDTH, HEIGHT))
        for row, column in np.ndindex(ROWS, COLUMNS):
            photo = read_photo(choose(paths), max_pixels=NO_LIMIT, max_bytes=NO_LIMIT)
            mosaic.paste(ImageOps.fit(photo.image, tile), (column * tile[0], row * tile[1]))
        file = io.BytesIO()
        mosaic.save(file, "JPEG", quality=quality)
        yield file.getvalue()


def full(data: bytes) -> Pixels:
    return np.array(Image.open(io.BytesIO(data)).resize((SIZE, SIZE), Image.Resampling.BICUBIC))


def reduced(data: bytes) -> Pixels:
    return model_input(decode(data, max_pixels=NO_LIMIT, at_least=SIZE), SPEC)


# Each step, done in full by plain Pillow and reduced by tokencx.
STEPS = {
    "decode alone": (
        lambda data: Image.open(io.BytesIO(data)).load(),
        lambda data: decode(data, max_pixels=NO_LIMIT, at_least=SIZE),
    ),
    "decode and resize": (full, reduced),
}


def milliseconds(step: Callable[[bytes], object], data: bytes) -> float:
    start = time.process_time()
    step(data)
    return 1000 * (time.process_time() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=4)
    parser.add_argument("--quality", type=int, default=90)
    options = parser.parse_args()

    files = list(large_jpegs(options.folder, options.count, options.quality))
    print(f"{WIDTH} x {HEIGHT}, {statistics.mean(map(len, files)) / 1e6:.1f} MB a file")
    for name, ways in STEPS.items():
        times = [[milliseconds(way, data) for way in ways] for data in files * 5]
        plain, ours = np.median(times, axis=0)
        print(f"{name}: {plain:.0f} ms in full, {ours:.0f} ms reduced, {plain / ours:.2f} times")
    errors = np.abs([reduced(data).astype(int) - full(data) for data in files])
    print(f"pixel difference, of 255: mean {errors.mean():.2f}, largest {errors.max()}")


if __name__ == "__main__":
    main()

"""TIFFs of any depth, band count, compression and layout, against tifffile's own reading."""

import io
import subprocess
import sys
import tracemalloc

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from tokencx_core.errors import DamagedImage, NotAnImage, TooLarge
from tokencx_core.images import decode, probe

LIMIT = 10**8
PICTURE = np.random.default_rng(0).integers(0, 256, (20, 36, 3), dtype=np.uint8)
PICTURE[0, 0], PICTURE[0, 1] = 0, 255
# A type of sample, the values of black and of white in it, and the bits that are stored.
DEPTHS = [
    *[("u1", 0, 255, None)] * 4,
    *[("u2", 0, white, None) for white in (255, 1023, 4095, 65535)],
    ("?", 0, 1, None),
    ("u1", 0, 15, 4),
    ("u2", 0, 4095, 12),
    ("i1", -128, 127, None),
    ("i2", -1024, 3071, None),
    ("u4", 0, 2**32 - 256, None),
    ("i4", 0, 10**6, None),
    *[(kind, 0, 1, None) for kind in ("f2", "f4", "f8")],
    ("f4", 0, 255, None),
    ("f8", -2.5, 2.5, None),
]


def written(array, **options):
    tifffile.imwrite(file := io.BytesIO(), array, **options)
    return file.getvalue()


def seen(data):
    return np.asarray(decode(data, max_pixels=LIMIT).image, dtype=int)


def some_tiff(rng):
    def any_of(*choices):
        return choices[rng.integers(len(choices))]

    kind, black, white, bits = any_of(*DEPTHS)
    bands = 1 if kind == "?" else any_of(1, 1, 2, 3, 3, 4, 5, 13)
    shares = rng.random((*rng.integers(17, 50, 2), bands))
    shares[0, 0], shares[0, 1] = 0, 1
    values = black + shares * (white - black)
    array = (values if "f" in kind else np.rint(values)).astype(kind)
    photometric = any_of("minisblack", "rgb" if bands > 2 else "miniswhite")
    compression = None if bits else any_of(None, "lzw", "zlib", "packbits", "lzma", "zstd")
    options = {
        "photometric": photometric,
        "compression": compression,
        "predictor": compression in ("lzw", "zlib") and kind != "?" and any_of(False, True),
        "bitspersample": bits,
        "byteorder": any_of("<", ">"),
        "bigtiff": any_of(False, False, True),
        **any_of({}, {"rowsperstrip": 5}, {} if bits else {"tile": (16, 32)}),
    }
    if bands == 1:
        return written(array[..., 0], **options), black, white, options
    options["planarconfig"] = any_of("contig", "separate")
    options["extrasamples"] = [0] * (bands - (3 if photometric == "rgb" else 1))
    stored = array if options["planarconfig"] == "contig" else np.moveaxis(array, 2, 0)
    return written(stored, **options), black, white, options | {"kind": kind}


@pytest.mark.parametrize("seed", range(4))
def test_any_tiff_gives_tifffiles_picture(seed):
    rng = np.random.default_rng(seed)
    for _ in range(150):
        data, black, white, options = some_tiff(rng)
        oracle = tifffile.imread(io.BytesIO(data)).astype(float)
        if options.get("planarconfig") == "separate":
            oracle = np.moveaxis(oracle, 0, 2)
        oracle = np.atleast_3d((oracle - black) / (white - black) * 255)
        oracle = oracle[..., [0, 1, 2] if oracle.shape[2] > 2 else [0, 0, 0]]
        if options["photometric"] == "miniswhite":
            oracle = 255 - oracle
        assert np.abs(seen(data) - oracle).max() <= 0.51, options
        header = probe(data, max_pixels=LIMIT)
        assert (header.height, header.width) == oracle.shape[:2]


def test_bands_that_are_left_out_and_values_that_are_stretched_are_told():
    twelve = np.rint(np.dstack([PICTURE, PICTURE]) / 255 * 4095).astype("u2")
    photo = decode(written(twelve, planarconfig="contig"), max_pixels=LIMIT)
    assert np.array_equal(photo.image, PICTURE)
    assert ["6 bands" in photo.warnings[0], "0 to 4095" in photo.warnings[1]] == [True, True]


@pytest.mark.parametrize("bands", [1, 3])
def test_a_declared_depth_keeps_a_dark_picture_dark(bands):
    dark = (PICTURE[..., :bands].astype("u2") * 3).squeeze()  # it would fit 10 bits
    stated = written(dark, extratags=[(281, "H", 1, 4095, True)])
    for data, depth, white in (stated, None, 4095), (stated, 14, 16383), (written(dark), 12, 4095):
        photo = decode(data, max_pixels=LIMIT, bit_depth=depth)
        expected = PICTURE[..., :bands] / white * 3 * 255
        assert np.abs(np.asarray(photo.image) - expected).max() <= 0.51
        assert photo.warnings == ()
    with pytest.raises(DamagedImage, match="the model takes 8 bits"):
        decode(stated, max_pixels=LIMIT, bit_depth=8)


def test_an_array_with_its_bands_last_is_one_picture_though_stored_row_by_row():
    data = written(np.dstack([PICTURE, PICTURE])[..., :5], photometric="minisblack")
    assert len(tifffile.TiffFile(io.BytesIO(data)).pages) == len(PICTURE)
    assert np.array_equal(seen(data), PICTURE)


@pytest.mark.parametrize("planes", ["contig", "separate"])
@pytest.mark.parametrize("alpha", ["unassalpha", "assocalpha"])
@pytest.mark.parametrize("colours", [1, 3])
def test_deep_transparency_is_laid_on_white(colours, alpha, planes):
    opacity = np.array([[0, 0.5, 1]])[..., None]
    grey = np.full((1, 3, colours), 0.4) * (opacity if alpha == "assocalpha" else 1)
    array = np.rint(np.dstack([grey, opacity]) * 65535).astype("u2")
    data = written(
        array if planes == "contig" else np.moveaxis(array, 2, 0),
        photometric="rgb" if colours == 3 else "minisblack",
        planarconfig=planes,
        extrasamples=[alpha],
    )
    np.testing.assert_allclose(seen(data)[0, :, 0], [255, 178, 102], atol=1)


def test_deep_palettes_inks_orientations_and_gaps():
    colours = np.random.default_rng(0).integers(0, 256, (3, 65536)).astype("u2")
    indices = PICTURE[..., 0].astype("u2") * 200
    data = written(indices, photometric="palette", colormap=colours * 257)
    assert np.array_equal(seen(data), colours.T[indices])

    inks = np.asarray(Image.fromarray(PICTURE).convert("CMYK")).astype("u2") * 257
    assert np.array_equal(seen(written(inks, photometric="separated")), PICTURE)

    turned = written(np.rot90(PICTURE).astype("u2") * 257, extratags=[(274, "H", 1, 6)])
    assert np.array_equal(seen(turned), PICTURE)
    assert probe(turned, max_pixels=LIMIT).width == 36

    gaps = np.where(PICTURE == 0, -9999, PICTURE / 255).astype("f4")
    data = written(gaps, photometric="rgb", extratags=[(42113, "s", 0, "-9999")])
    assert np.array_equal(seen(data), PICTURE)


@pytest.mark.parametrize("tile", [None, (16, 16)])
@pytest.mark.parametrize("array", [PICTURE, PICTURE[..., 0]], ids=["colour", "grey"])
def test_jpeg_inside_a_tiff_is_read(array, tile):
    smooth = np.asarray(Image.fromarray(array[:2, :3]).resize((96, 64), Image.Resampling.BICUBIC))
    data = written(smooth, compression="jpeg", tile=tile)
    assert np.abs(seen(data) - np.atleast_3d(tifffile.imread(io.BytesIO(data)))).mean() < 1.5


@pytest.mark.parametrize(
    ("array", "options", "cause"),
    [
        (PICTURE, {"compression": "jpeg2000"}, "JPEG2000 compression"),
        (PICTURE[..., 0].astype("c8"), {}, "not real numbers"),
        (PICTURE.astype("u2"), {"photometric": "cielab"}, "16 bits in the colour model CIELAB"),
    ],
)
def test_a_kind_that_is_not_read_is_named(array, options, cause):
    with pytest.raises(DamagedImage, match=cause):
        decode(written(array, **options), max_pixels=LIMIT)


def test_without_imagecodecs_plain_lzw_is_read_and_deep_lzw_names_the_package():
    program = """
import sys
sys.modules["imagecodecs"] = None
from tokencx_core.images import decode
for data in sys.argv[1:]:
    try:
        print(decode(bytes.fromhex(data), max_pixels=10**6).width)
    except Exception as error:
        print(error)
"""
    files = [written(PICTURE.astype(kind), compression="lzw").hex() for kind in ("u1", "u2")]
    plain, deep = subprocess.check_output([sys.executable, "-c", program, *files]).splitlines()
    assert (plain, b"pip install imagecodecs" in deep) == (b"36", True)


@pytest.mark.parametrize("compression", [None, "lzw", "zlib"])
def test_a_damaged_deep_tiff_gives_a_photo_or_one_of_our_errors(compression):
    data = written(PICTURE.astype("u2") * 257, compression=compression, tile=(16, 16))
    with pytest.raises(DamagedImage, match="ends early"):
        decode(data[:-40], max_pixels=LIMIT)
    rng = np.random.default_rng(0)
    for _ in range(200):
        changed = bytearray(data)
        changed[rng.integers(400)] = rng.integers(256)
        try:
            photo = decode(bytes(changed), max_pixels=10**5)
        except (DamagedImage, NotAnImage, TooLarge) as error:
            assert "\n" not in error.detail
        else:
            assert photo.image.size == (photo.width, photo.height)


def test_many_bands_and_huge_tiles_count_against_the_limit():
    for data in (
        written(np.zeros((20, 20, 200), "u2"), planarconfig="contig", compression="zlib"),
        written(np.zeros((20, 20), "u2"), tile=(256, 256), compression="zlib"),
    ):
        with pytest.raises(TooLarge, match="unpack to"):
            probe(data, max_pixels=1000)


@pytest.mark.parametrize("kind", ["u1", "u2", "f8"])
def test_the_estimate_of_memory_covers_the_arrays(kind):
    data = written(np.ones((5, 700, 700), kind), planarconfig="separate", compression="zlib")
    tracemalloc.start()
    decode(data, max_pixels=LIMIT)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < probe(data, max_pixels=LIMIT).decode_bytes


@pytest.mark.parametrize("opaque", [[], [np.full((20, 36), 65535)]], ids=["RGB", "RGBA"])
def test_a_colour_png_that_fills_12_of_its_16_bits_is_not_black_either(opaque):
    data = imagecodecs.png_encode(np.dstack([np.rint(PICTURE / 255 * 4095), *opaque]).astype("u2"))
    assert np.array_equal(seen(data), PICTURE)

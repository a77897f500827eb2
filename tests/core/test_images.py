import csv
import io
import struct
import subprocess
import sys
import zlib

import imagecodecs
import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageFile

from tokencx_core.catalog import BUILT_IN
from tokencx_core.datasets import list_photos
from tokencx_core.errors import DamagedImage, InvalidOption, NotAnImage, NotFound, TooLarge
from tokencx_core.images import decode, model_input, probe, read_photo

LIMIT = 10**8
FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIC"]
QUARTERS = np.array([[[220, 30, 30], [30, 220, 30]], [[30, 30, 220], [220, 220, 30]]], np.uint8)
UPRIGHT = QUARTERS.repeat(32, axis=0).repeat(48, axis=1)
NOISE = np.random.default_rng(0).integers(0, 256, (64, 96, 3), dtype=np.uint8)
RAMP = np.tile(np.arange(256), (4, 1))

# How a camera stores an upright picture, from the table in the EXIF standard.
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.swapaxes(0, 1),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(UPRIGHT, -1),
}


def saved(image, format, **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    file = io.BytesIO()
    if format == "HEIC":
        pillow_heif.from_pillow(image).save(file, **options)
    else:
        image.save(file, format, **options)
    return file.getvalue()


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def png_chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def pixels(data):
    photo = decode(data, max_pixels=LIMIT)
    assert photo.image.mode == "RGB"
    return np.asarray(photo.image, dtype=int)


def as_input(photo, size):
    return model_input(photo, BUILT_IN["vit_b16"].model_copy(update={"input_size": size}))


def distance(a, b):
    assert a.shape == b.shape
    return np.abs(a.astype(int) - b).mean()


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIC"])
def test_every_orientation_comes_out_upright_once(format, orientation):
    data = saved(STORED[orientation], format, exif=exif(orientation))
    header, photo = probe(data, max_pixels=LIMIT), decode(data, max_pixels=LIMIT)
    assert header.format.upper() == format
    assert (header.width, header.height) == (photo.width, photo.height) == (96, 64)
    assert distance(np.asarray(photo.image), UPRIGHT) < 8
    assert not photo.image.getexif()


def test_a_compressed_tiff_is_turned_once_too():
    data = saved(STORED[6], "TIFF", exif=exif(6), compression="tiff_lzw")
    assert distance(pixels(data), UPRIGHT) == 0


def test_png_orientation_may_follow_the_pixels():
    plain = saved(STORED[6], "PNG")
    data = plain[:-12] + png_chunk(b"eXIf", exif(6)[6:]) + plain[-12:]
    assert probe(data, max_pixels=LIMIT).width == 96
    assert distance(pixels(data), UPRIGHT) == 0


@pytest.mark.parametrize("tags", [exif(0), exif(9), b"Exif\0\0nonsense"])
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_broken_metadata_leaves_the_photo_as_stored(format, tags):
    assert distance(pixels(saved(UPRIGHT, format, exif=tags)), UPRIGHT) < 8


@pytest.mark.parametrize(
    ("values", "format", "warns"),
    [
        ((RAMP * 257).astype("<u2"), "PNG", False),
        ((RAMP * 257).astype(">u2"), "TIFF", False),
        ((RAMP * 257).astype(np.int32), "TIFF", False),
        (np.rint(RAMP * 4095 / 255).astype("<u2"), "PNG", True),
        ((RAMP / 255).astype(np.float32), "TIFF", False),
        (RAMP.astype(np.float32), "TIFF", True),
        ((RAMP * 40 - 1000).astype(np.float32), "TIFF", True),
    ],
)
def test_deep_values_are_scaled_and_not_clipped_to_white(values, format, warns):
    photo = decode(saved(values, format), max_pixels=LIMIT)
    assert np.array_equal(np.asarray(photo.image)[..., 0], RAMP)
    assert bool(photo.warnings) == warns


def with_chunk(png, kind, body):
    return png[:33] + png_chunk(kind, body) + png[33:]


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("format", ["png", "tiff"])
@pytest.mark.parametrize("bands", [1, 3])
def test_every_usual_sensor_depth_gives_the_same_photo(bits, format, bands):
    values = np.rint(np.dstack([RAMP] * bands).squeeze() / 255 * (2**bits - 1)).astype("u2")
    data = getattr(imagecodecs, f"{format}_encode")(values)
    assert np.abs(pixels(data)[..., 0].astype(int) - RAMP).max() <= 1


def test_a_png_may_declare_its_depth():
    dark = saved((RAMP * 4).astype("<u2"), "PNG")  # it would fit 10 bits
    assert pixels(with_chunk(dark, b"sBIT", b"\x0c")).max() == round(1020 / 4095 * 255)
    shifted = saved((RAMP * 32).astype("<u2"), "PNG")
    assert pixels(with_chunk(shifted, b"sBIT", b"\x0c")).max() == round(8160 / 65535 * 255)


# ITU-R BT.2408 puts an 18 % grey card at 26 nits, and at a signal of 38 % in both PQ and HLG. That
# is 26 / 203 of white, or 100 in sRGB. The CSS Color 4 value of sRGB's red in Display P3 follows.
@pytest.mark.parametrize(
    ("primaries", "transfer", "stored", "expected"),
    [
        (9, 16, (97,) * 3, (100,) * 3),
        (9, 18, (97,) * 3, (100,) * 3),
        (12, 13, (234, 51, 35), (255, 0, 0)),
        (1, 13, (234, 51, 35), (234, 51, 35)),
    ],
)
@pytest.mark.parametrize("format", ["PNG", "AVIF", "HEIC"])
def test_hdr_and_wide_gamut_without_a_profile_become_srgb(
    format, primaries, transfer, stored, expected
):
    image = Image.new("RGB", (16, 16), stored)
    if format == "PNG":
        data = with_chunk(saved(image, "PNG"), b"cICP", bytes([primaries, transfer, 0, 1]))
    elif format == "AVIF":
        data = saved(image, "AVIF", quality=100, subsampling="4:4:4")
        at = data.index(b"colrnclx") + 8
        data = data[:at] + bytes([0, primaries, 0, transfer]) + data[at + 4 :]
    else:
        points = {"color_primaries": primaries, "transfer_characteristics": transfer}
        pillow_heif.from_pillow(image).save(file := io.BytesIO(), quality=-1, chroma=444, **points)
        data = file.getvalue()
    assert np.abs(pixels(data)[8, 8].astype(int) - expected).max() <= 4


def test_a_dim_16_bit_photo_stays_dim():
    assert np.array_equal(pixels(saved((RAMP // 4 * 257).astype("<u2"), "PNG"))[..., 0], RAMP // 4)


def test_float_values_that_are_not_numbers_become_black():
    values = np.array([[np.nan, np.inf, 0.2, 1]], np.float32)
    assert pixels(saved(values, "TIFF"))[0, :, 0].tolist() == [0, 0, 51, 255]


@pytest.mark.parametrize(("mode", "format"), [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("LAB", "TIFF")])
def test_other_colour_models_become_rgb(mode, format):
    assert distance(pixels(saved(Image.fromarray(UPRIGHT).convert(mode), format)), UPRIGHT) < 4


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
RED_FOR_BLUE = SRGB.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIC"])
def test_a_colour_profile_is_converted_to_srgb(format):
    data = saved(UPRIGHT[..., ::-1], format, icc_profile=RED_FOR_BLUE)
    assert distance(pixels(data), UPRIGHT) < 8


def test_an_srgb_profile_changes_no_pixel():
    assert distance(pixels(saved(NOISE, "PNG", icc_profile=SRGB)), NOISE) == 0


def test_a_broken_profile_is_a_warning():
    photo = decode(saved(NOISE, "PNG", icc_profile=SRGB[:100]), max_pixels=LIMIT)
    assert distance(np.asarray(photo.image), NOISE) == 0
    assert "colour profile" in photo.warnings[0]


@pytest.mark.parametrize("options", [{}, {"icc_profile": RED_FOR_BLUE}], ids=["plain", "profile"])
@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_transparency_is_laid_on_white(mode, options):
    black = Image.fromarray(np.array([[[0, 0, 0, alpha] for alpha in (0, 51, 255)]], np.uint8))
    assert pixels(saved(black.convert(mode), "PNG", **options))[0, :, 1].tolist() == [255, 204, 0]


@pytest.mark.parametrize(
    ("mode", "format", "key"),
    [
        ("P", "GIF", 0),
        ("P", "PNG", 0),
        ("L", "PNG", 0),
        ("I;16", "PNG", 0),
        ("RGB", "PNG", (0,) * 3),
    ],
)
def test_a_transparent_colour_is_white(mode, format, key):
    assert (pixels(saved(Image.new(mode, (4, 4)), format, transparency=key)) == 255).all()


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF", "AVIF", "MPO"])
def test_the_first_frame_is_used_with_a_warning(format):
    data = saved(UPRIGHT, format, save_all=True, append_images=[Image.fromarray(STORED[3])])
    photo = decode(data, max_pixels=LIMIT)
    assert distance(np.asarray(photo.image), UPRIGHT) < 8
    assert ["first" in warning for warning in photo.warnings] == [True]


@pytest.mark.parametrize(
    ("format", "options"),
    [(format, {}) for format in FORMATS]
    + [("JPEG", {"progressive": True}), ("TIFF", {"compression": "tiff_lzw"})],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_cut_off_file_is_an_error(format, options):
    data = saved(NOISE, format, **options)
    assert decode(data, max_pixels=LIMIT).warnings == ()
    for length in (40, len(data) // 2, len(data) * 9 // 10):
        for at_least in (None, 4):
            with pytest.raises(DamagedImage, match=f"(?i){format}"):
                decode(data[:length], max_pixels=LIMIT, at_least=at_least)


def test_a_cut_off_jpeg_is_an_error_where_the_program_lets_pillow_pad_it(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with pytest.raises(DamagedImage):
        decode(saved(NOISE, "JPEG")[:2000], max_pixels=LIMIT)


@pytest.fixture(scope="module")
def small_files():
    return {format: saved(UPRIGHT[24:40, 40:56], format) for format in FORMATS}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.filterwarnings("ignore::UserWarning")
@given(place=st.floats(0, 1, exclude_max=True), byte=st.integers(0, 255))
def test_a_changed_byte_gives_a_photo_or_one_of_our_errors(small_files, format, place, byte):
    data = bytearray(small_files[format])
    data[int(place * len(data))] = byte
    try:
        photo = decode(bytes(data), max_pixels=10**6)
    except (DamagedImage, NotAnImage, TooLarge) as error:
        assert "\n" not in error.detail
    else:
        assert photo.image.size == (photo.width, photo.height)


@pytest.mark.parametrize(
    "data",
    [b"", b"BMW cars are on this list", b"<svg/>", b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom"]
    + [saved(UPRIGHT, format) for format in ("PPM", "ICO", "EPS", "TGA")],
    ids=["empty", "text", "svg", "video", "ppm", "ico", "eps", "tga"],
)
def test_other_files_are_not_images(data):
    with pytest.raises(NotAnImage, match="JPEG, PNG"):
        decode(data, max_pixels=LIMIT)


@pytest.mark.parametrize("read", [probe, decode])
def test_the_pixel_limit_is_ours_and_is_read_from_the_header(read):
    size = png_chunk(b"IHDR", struct.pack(">IIBBBBB", 20_000, 10_000, 8, 2, 0, 0, 0))
    data = b"\x89PNG\r\n\x1a\n" + size + png_chunk(b"IDAT", b"")
    with pytest.raises(TooLarge, match="20000 x 10000"):
        read(data, max_pixels=199_999_999)
    assert probe(data, max_pixels=200_000_000).decode_bytes >= 4 * 200_000_000


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "BMP"])
def test_pillows_own_limit_does_not_apply(monkeypatch, format):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert distance(pixels(saved(UPRIGHT, format)), UPRIGHT) < 8


def test_pillow_is_left_as_it_was_for_the_rest_of_the_program():
    program = """
import sys
from PIL import Image, ImageFile
state = lambda: (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, "HEIF" in Image.OPEN)
before = state()
from tokencx_core.images import decode
decode(sys.stdin.buffer.read(), max_pixels=10**9)
assert state() == before
"""
    subprocess.run([sys.executable, "-c", program], input=saved(UPRIGHT, "HEIC"), check=True)


def test_a_small_photo_gives_exactly_the_pixels_of_plain_pillow():
    data = saved(Image.fromarray(NOISE).resize((1100, 895)), "JPEG")
    expected = Image.open(io.BytesIO(data)).resize((224, 224), Image.Resampling.BICUBIC)
    actual = as_input(decode(data, max_pixels=LIMIT, at_least=224), 224)
    assert np.array_equal(actual, expected)
    assert actual.dtype == np.uint8
    assert actual.flags.writeable


@pytest.mark.parametrize("format", ["JPEG", "BMP"])
@pytest.mark.parametrize("size", [(2000, 1504), (1801, 1201)])
def test_a_large_photo_is_reduced_and_resizes_to_the_same_pixels(format, size):
    data = saved(Image.fromarray(NOISE).resize(size), format, exif=exif(6))
    full, reduced = decode(data, max_pixels=LIMIT), decode(data, max_pixels=LIMIT, at_least=64)
    assert (reduced.width, reduced.height) == full.image.size
    assert 128 <= min(reduced.image.size) < 256
    assert distance(as_input(reduced, 64), as_input(full, 64)) < 1.5


def test_every_sample_file_decodes_and_the_turned_ones_agree(data):
    folder = data / "formats"
    with (folder / "index.csv").open() as index:
        names = [row["file"] for row in csv.DictReader(index)]
    assert [entry.path for entry in list_photos(folder).entries] == sorted(
        folder / name for name in names
    )
    limits = {"max_pixels": LIMIT, "max_bytes": LIMIT, "at_least": 32}
    seen = {name: as_input(read_photo(folder / name, **limits), 32) for name in names}
    pairs = [(f"exif/Landscape_{n}.jpg", "exif/Landscape_1.jpg") for n in range(2, 9)]
    pairs += [
        (name, "plain/hopper.png") for name in names if "hopper" in name and "gray/" not in name
    ]
    assert [name for name, same in pairs if distance(seen[name], seen[same]) > 6] == []


def test_reading_a_file_goes_by_its_content_and_keeps_the_byte_limit(tmp_path):
    path = tmp_path / "really a png.jpg"
    size = path.write_bytes(saved(UPRIGHT, "PNG"))
    assert read_photo(path, max_pixels=LIMIT, max_bytes=size).width == 96
    with pytest.raises(TooLarge, match="TOKENCX_MAX_IMAGE_BYTES"):
        read_photo(path, max_pixels=LIMIT, max_bytes=size - 1)


def test_a_missing_file_or_folder_names_the_cause(tmp_path):
    with pytest.raises(NotFound, match=r"gone\.jpg.*No such file"):
        read_photo(tmp_path / "gone.jpg", max_pixels=LIMIT, max_bytes=LIMIT)
    with pytest.raises(InvalidOption, match=r"gone.*No such file"):
        list_photos(tmp_path / "gone")


def test_finding_photos_skips_clutter_and_loops_but_follows_links(tmp_path):
    wanted = ["in/a/deep/x.HEIC", "in/b.JPEG", "in/dir.jpg/c.png"]
    clutter = ["in/._b.JPEG", "in/.git/d.png", "in/__MACOSX/e.jpg", "in/notes.txt"]
    for name in [*wanted, *clutter, "elsewhere/f.webp"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "in/a/loop").symlink_to(tmp_path / "in")
    (tmp_path / "in/self").symlink_to(tmp_path / "in/self")
    (tmp_path / "in/linked").symlink_to(tmp_path / "elsewhere")
    expected = [tmp_path / name for name in [*wanted, "in/linked/f.webp"]]
    assert [entry.path for entry in list_photos(tmp_path / "in").entries] == expected


@pytest.mark.parametrize("format", ["PNG", "BMP", "TIFF"])
@pytest.mark.parametrize("shape", [(1, 65_536), (65_536, 1)])
def test_a_side_longer_than_jpegs_is_refused_from_the_header(format, shape):
    line = np.zeros(shape, np.uint8)
    with pytest.raises(TooLarge, match="65,535"):
        probe(saved(line, format), max_pixels=LIMIT)
    assert probe(saved(line[:65_535, :65_535], format), max_pixels=LIMIT).format == format


@pytest.mark.parametrize(
    ("format", "before", "part"),
    [
        ("PNG", b"IDAT", b"\0\0\0\0tEST" + struct.pack(">I", zlib.crc32(b"tEST"))),
        ("PNG", b"IEND", b"\0\0\0\0IDAT" + struct.pack(">I", zlib.crc32(b"IDAT"))),
        ("JPEG", b"\xff\xdb", b"\xff\xfe\0\2"),
        ("GIF", b",\0\0\0\0", b"!\1\1a\0"),
    ],
)
def test_a_file_of_endless_empty_parts_is_refused(format, before, part):
    data = saved(UPRIGHT, format)
    at = data.index(before) - 4 * (format == "PNG")
    with pytest.raises(TooLarge, match="too many small parts"):
        decode(data[:at] + part * 500_000 + data[at:], max_pixels=LIMIT)

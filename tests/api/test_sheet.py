import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.api.support import encode, make_bank, picture, serving
from tokencx_core.exports import pictures


def sheet(client, data, **options):
    response = client.post("/explain", content=data, params={"format": "png", **options})
    assert response.status_code == 200, response.text
    return Image.open(io.BytesIO(response.content), formats=["PNG"])


@given(st.integers(14, 400), st.integers(14, 400), st.integers(0, 99))
def test_maps_are_upsampled_as_torch_does(width, height, seed):
    grid = np.random.default_rng(seed).random((14, 14), np.float32)
    expected = torch.nn.functional.interpolate(
        torch.tensor(grid)[None, None], (height, width), mode="bilinear", align_corners=False
    )
    np.testing.assert_allclose(pictures.upsample(grid, (width, height)), expected[0, 0], atol=1e-5)


def test_the_colour_scale_grows_lighter_throughout():
    ramp = pictures.colour(np.linspace(0, 1, 32)[None]).convert("L")
    assert (np.diff(np.array(ramp, int)) > 0).all()


@pytest.mark.parametrize(
    ("accept", "query", "expected"),
    [
        ("image/png", "", "image/png"),
        ("image/png, */*", "", "image/png"),
        ("application/json;q=0.5, image/*", "", "image/png"),
        ("image/png;q=0.5, application/json", "", "application/json"),
        ("text/html,image/webp,image/apng,*/*;q=0.8", "", "application/json"),
        ("image/png", "?format=json", "application/json"),
    ],
)
def test_the_format_follows_the_option_and_then_accept(client, accept, query, expected):
    response = client.post(
        f"/explain{query}", content=encode(picture()), headers={"accept": accept}
    )
    assert response.headers["content-type"] == expected


def test_a_cmyk_photo_appears_in_its_colour_and_proportions(client):
    green = Image.new("CMYK", (400, 100), (255, 0, 255, 0))
    pixels = np.array(sheet(client, encode(green, "JPEG")), int)
    first_tile = pixels[:, : 24 + 320 + 6]
    rows, columns = np.nonzero(first_tile[..., 1] > first_tile[..., [0, 2]].max(-1) + 60)
    rows = rows[rows < rows.min() + 100]
    assert (np.ptp(columns) + 1) / (np.ptp(rows) + 1) == 4


@pytest.mark.parametrize("size", [(4000, 3), (3, 4000), (1, 1)])
def test_an_extreme_shape_gives_a_sheet_of_ordinary_size(client, size):
    assert all(150 < side < 2000 for side in sheet(client, encode(picture(size=size))).size)


@pytest.mark.slow
def test_many_concepts_and_classes_wrap_into_rows(settings, tiny):
    make_bank(settings.home, tiny, "wide", rank=25)
    with serving(settings) as client:
        one = sheet(client, encode(picture()), target=0)
        ten = sheet(client, encode(picture()), target=list(range(10)))
    assert max(one.width, ten.width) < 2000
    assert one.height < ten.height < 8000

"""The preview of the regions is what the download holds."""

import json

import numpy as np
from playwright.sync_api import expect
from pycocotools.mask import decode, frPyObjects

from tests.api.support import encode, picture
from tests.labeling.support import overlap
from tests.web.support import button, check_access, choose_class, download, settled, upload

SIZE = (150, 100)


def previewed(page):
    settled(page)
    read = """(canvas, [width, height]) => {
        const pen = new OffscreenCanvas(width, height).getContext("2d");
        pen.drawImage(canvas, 0, 0, width, height);
        return [...pen.getImageData(0, 0, width, height).data.filter((_, at) => at % 4 === 3)];
    }"""
    alpha = page.locator(".regions canvas").evaluate(read, list(SIZE))
    return np.reshape(alpha, SIZE[::-1]) > 70


def downloaded(page):
    coco = json.loads(download(page, page, "coco").path().read_bytes())
    runs = [each["segmentation"] for each in coco["annotations"]]
    return decode(frPyObjects(runs, *SIZE[::-1])).any(axis=2)


def test_the_preview_follows_the_refinement_and_the_threshold_as_the_download_does(page):
    upload(page, encode(picture(5, SIZE)))
    choose_class(page, "tench")
    page.get_by_label("Format").select_option("coco")
    expect(page.get_by_text("as in the download")).to_be_visible()
    check_access(page)
    masks = []
    for change in (
        lambda: None,
        lambda: page.get_by_label("Outline follows").select_option("none"),
        lambda: page.get_by_label("Threshold").fill("0.6"),
    ):
        change()
        masks.append(previewed(page))
        assert overlap(masks[-1], downloaded(page)) > 0.9
    assert overlap(masks[0], masks[1]) < 0.98
    assert masks[2].sum() < 0.8 * masks[1].sum()
    page.get_by_label("Opacity").fill("0")
    expect(page.locator(".regions canvas")).to_have_css("opacity", "1")
    page.get_by_label("Shape").select_option("polygon")
    coco = json.loads(download(page, page, "coco").path().read_bytes())
    polygons = sum(len(each["segmentation"]) for each in coco["annotations"])
    expect(page.get_by_text("as in the download")).to_contain_text(f" in {polygons} polygon")
    button(page, "Copy curl call").click()
    expect(page.locator(".exports pre")).to_contain_text("refine=none&threshold=0.6")

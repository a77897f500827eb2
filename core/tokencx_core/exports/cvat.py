"""An annotation file in the format "CVAT for images 1.1"."""

import re
from collections.abc import Iterable, Iterator
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from tokencx_core.regions import Labeled, Mask

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
# Where a name fits none of a task's photos, CVAT takes the id as a frame's number. With these ids
# it refuses the file, and does not put the regions on another photo.
_NO_FRAME = 1_000_000_000


def export(photos: Iterable[Labeled], shape: str) -> bytes:
    root = Element("annotations")
    SubElement(root, "version").text = "1.1"
    task = SubElement(SubElement(root, "meta"), "task")
    names: dict[str, None] = {}
    for index, photo in enumerate(photos):
        image = _add(
            root, "image", id=_NO_FRAME + index, name=photo.name, **dict(photo.answer.image)
        )
        for group, region in enumerate(photo.regions, start=1):
            names[region.label] = None
            for tag, geometry in _shapes(region.mask, shape):
                state = {"source": "auto", "occluded": 0, "z_order": 0, "group_id": group}
                _add(image, tag, label=region.label, **state, **geometry)
    SubElement(task, "mode").text = "annotation"
    labels = SubElement(task, "labels")
    for name in names:
        SubElement(SubElement(labels, "label"), "name").text = name
    ElementTree.indent(root)
    text = _NOT_XML.sub("\ufffd", ElementTree.tostring(root, "unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'.encode()


def _shapes(mask: Mask, shape: str) -> Iterator[tuple[str, dict[str, object]]]:
    x0, y0, x1, y1 = mask.box
    if shape == "box":
        yield "box", {"xtl": x0, "ytl": y0, "xbr": x1, "ybr": y1}
    elif shape == "polygon":
        for polygon in mask.polygons():
            yield "polygon", {"points": ";".join(f"{x},{y}" for x, y in polygon)}
    else:
        rle = ", ".join(map(str, mask.cropped().counts()))
        yield "mask", {"rle": rle, "left": x0, "top": y0, "width": x1 - x0, "height": y1 - y0}


def _add(parent: Element, tag: str, /, **attributes: object) -> Element:
    return SubElement(parent, tag, {name: str(value) for name, value in attributes.items()})

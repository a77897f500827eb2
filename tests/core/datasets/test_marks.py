import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tokencx_core.catalog import BUILT_IN, Crop
from tokencx_core.classes import imagenet_classes
from tokencx_core.datasets import in_turns, read_dataset
from tokencx_core.datasets.boxes import Box, draw_boxes, read_boxes
from tokencx_core.datasets.masks import draw_mask
from tokencx_core.errors import InvalidOption

CLEAN = "file,label,x0,y0,x1,y1\r\nété.jpg,tench,10,20.5,30,40\r\n"
VOC = """<annotation><filename>été.jpg</filename><size><width>80</width><height>60</height></size>
<object><name>tench</name><part><bndbox><xmin>1</xmin></bndbox></part>
<bndbox><xmin>11</xmin><ymin>21.5</ymin><xmax>30</xmax><ymax>40</ymax></bndbox></object></annotation>"""
COCO = {
    "images": [{"id": 5, "file_name": "été.jpg", "width": 80, "height": 60}],
    "categories": [{"id": 1, "name": "tench"}],
    "annotations": [{"image_id": 5, "category_id": 1, "bbox": [10, 20.5, 20, 19.5]}],
}
SAME_BOX = {
    "clean.csv": CLEAN.encode(),
    "excel.csv": CLEAN.encode("utf-8-sig"),
    "windows.csv": CLEAN.encode("cp1252"),
    "unicode.txt": CLEAN.replace(",", "\t").encode("utf-16"),
    "german.csv": CLEAN.replace(",", ";").replace("20.5", "20,5").encode(),
    "titled.csv": f"sep=,\nMy boxes,,\n\n{CLEAN},,,,,\n".encode(),
    "shuffled.csv": "Y Max, XMax ,Class,ymin,xmin,File Name\n40,30,tench,20.5,10,été.jpg".encode(),
    "from_one.csv": "file,label,x1,y1,x2,y2\nété.jpg,tench,10,20.5,30,40".encode(),
    "sized.csv": "file,label,x,y,w,h\nété.jpg,tench,10,20.5,20,19.5".encode(),
    "total.csv": f"{CLEAN}Total,,10,20.5,30,40".encode(),
    "voc.xml": VOC.encode(),
    "spaced.json": json.dumps(COCO).replace("tench", " tench ").encode(),
    "coco.json": json.dumps(COCO).encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", SAME_BOX)
def test_a_box_is_the_same_however_it_was_saved(tmp_path, name):
    (tmp_path / name).write_bytes(SAME_BOX[name])
    (box,) = read_boxes(tmp_path / name)
    assert (box.file, box.label, box.corners) == ("été.jpg", "tench", (10, 20.5, 30, 40))


@pytest.mark.parametrize(("other", "x1"), [("0,5", 1200), ("0.5", 1.2)])
def test_a_point_marks_thousands_in_a_table_with_decimal_commas(tmp_path, other, x1):
    (tmp_path / "a.csv").write_text(f"file;x0;y0;x1;y1\na.jpg;1;2;1.200;9\nb.jpg;{other};2;8;9")
    assert read_boxes(tmp_path / "a.csv")[0].corners == (1, 2, x1, 9)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "file,x0\na.jpg,1", "no header row"),
        ("a.csv", "file,width,height,x0,y0,x1\na.jpg,9,9,1,2,3", "no header row"),
        ("a.csv", "file,x0,y0,x1,y1", "no box"),
        ("a.csv", "file,x0,y0,x1,y1\n\na.jpg,1,nan,3,4", "line 3: y0 is 'nan'"),
        ("a.csv", "file,x0,y0,x1,y1\na.jpg,1,2,3", "has no y1"),
        ("a.csv", "file,x0,y0,x1,y1\na.jpg,1,2,5,3,4", "more cells"),
        ("a.csv", "file,x0,y0,x1,y1\na.jpg,9,2,3,4", "is empty"),
        ("a.csv", "file,x0,y0,x1,y1\na.jpg,.1,.2,.3,.4", "in fractions"),
        ("a.csv", "file,x0,y0,x1,y1\na.jpg,.1,.2,1.02,.9", "in fractions"),
        ("a.csv", "file,x,y,w,h\na.jpg,.6,.5,.8,.9", "in fractions"),
        ("a.csv", "file,x0,y0,x1,y1\na.jpg,0,0,1,1", "in fractions"),
        ("a.csv", 'file,x0,y0,x1,y1\na.jpg,1,2,"1,300",4', "thousands or decimals"),
        ("a.xlsx", "PK\x03\x04", "workbook"),
        ("a.xml", "<annotation>", "not Pascal VOC"),
        ("a.json", "[]", "not COCO"),
    ],
)
def test_a_bad_file_of_boxes_names_its_fault(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(InvalidOption, match=cause):
        read_boxes(tmp_path / name)


def test_boxes_follow_a_resized_photo_but_not_a_turned_one():
    box, expected = Box("a", "", (20, 0, 60, 30), (80, 60)), np.zeros((8, 8), bool)
    expected[:4, 2:6] = True
    np.testing.assert_array_equal(draw_boxes([box], (400, 300), seeing(8)), expected)
    with pytest.raises(InvalidOption, match="upright photo has 60 x 80"):
        draw_boxes([box], (60, 80), seeing(8))


def palette(levels):
    image = Image.fromarray(levels.astype(np.uint8))
    image.putpalette(np.random.default_rng(0).integers(256, size=768).tolist())
    return image


OBJECT = np.pad(np.ones((16, 24), np.uint8), ((8, 8), (8, 0)))
VOID = np.pad(np.ones((2, 32), np.uint8), ((0, 30), (0, 0)))
MASKS = {
    "ones.png": Image.fromarray(OBJECT),
    "white.png": Image.fromarray(OBJECT * 255),
    "bits.png": Image.fromarray(OBJECT > 0),
    "deep.png": Image.fromarray(OBJECT.astype(np.uint16) * 65535),
    "trimap.png": Image.fromarray(2 - OBJECT),
    "voc.png": palette(OBJECT * 12 + VOID * 255),
    "red.png": Image.fromarray(np.dstack([OBJECT * 128, OBJECT * 0, OBJECT * 0])),
    "cutout.png": Image.fromarray(np.dstack([VOID * 255] * 3 + [OBJECT * 255])),
    "lossy.jpg": Image.fromarray(OBJECT * 255).resize((100, 100)),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_is_the_same_however_it_was_saved(tmp_path, name):
    MASKS[name].save(tmp_path / name)
    np.testing.assert_array_equal(
        draw_mask(tmp_path / name, (), (64, 64), seeing(8)), OBJECT[::4, ::4]
    )


def test_mask_values_override_the_guess(tmp_path):
    MASKS["trimap.png"].save(path := tmp_path / "mask.png")
    np.testing.assert_array_equal(draw_mask(path, [2], (32, 32), seeing(32)), 1 - OBJECT)
    with pytest.raises(InvalidOption, match="marks nothing"):
        draw_mask(path, [7], (32, 32), seeing(32))


def listed(folder, names, **files):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    dataset = read_dataset(folder, imagenet_classes(), **files)
    return in_turns(dataset.entries, 0), dataset.notes


def test_the_first_photos_are_balanced_over_the_classes(tmp_path):
    names = [f"tench/{n}.jpg" for n in range(9)] + [f"church/{n}.jpg" for n in range(2)]
    entries, _ = listed(tmp_path, [*names, "n01443537_a.jpg"])
    assert sorted(entry.class_id for entry in entries[:3]) == [0, 1, 497]
    assert sorted(entry.class_id for entry in entries[3:5]) == [0, 497]
    assert len(entries) == 12


def test_a_row_finds_its_photo_by_the_end_of_its_path(tmp_path):
    table = tmp_path / "boxes.csv"
    rows = [r".\Tench\1.JPG,church", r"tench\1.jpg,tench", "2,", "gone.jpg,"]
    table.write_text("file,class,x0,y0,x1,y1\n" + "".join(f"{row},0,0,5,5\n" for row in rows))
    entries, warnings = listed(
        tmp_path, ["tench/1.jpg", "church/1.jpg", "church/2.png"], boxes=table
    )
    labels = {entry.name: [box.label for box in entry.boxes] for entry in entries}
    assert labels == {"tench/1.jpg": ["tench"], "church/1.jpg": [], "church/2.png": [""]}
    assert "gone.jpg" in warnings[0]
    for row, cause in (("1.jpg", "could be church/1.jpg or tench/1.jpg"), ("gone", "No photo of")):
        table.write_text(f"file,x0,y0,x1,y1\n{row},0,0,5,5")
        with pytest.raises(InvalidOption, match=cause):
            listed(tmp_path, [], boxes=table)


def test_masks_are_not_photos_and_their_table_gives_the_class(tmp_path):
    (table := tmp_path / "masks.csv").write_text("file,mask,synset\ni/a.jpg,m/a.png,n02124075")
    (entry,), _ = listed(tmp_path, ["i/a.jpg", "m/a.png"], masks=table)
    assert (entry.name, entry.class_id, entry.mask) == ("i/a.jpg", 285, tmp_path / "m/a.png")


def test_a_manifest_picks_photos_from_imagenets_own_layout(tmp_path):
    (tmp_path / "boxes").mkdir()
    for name in "ab":
        (tmp_path / f"boxes/{name}.xml").write_text(VOC.replace("été.jpg", name))
    manifest = {"image_id": ["a"], "rel_path": ["ILSVRC/Data/CLS-LOC/val/a.JPEG"]}
    pq.write_table(pa.table(manifest), tmp_path / "list.parquet")
    files = {"boxes": tmp_path / "boxes", "listing": tmp_path / "list.parquet"}
    (entry,), warnings = listed(tmp_path / "val", ["a.JPEG", "b.JPEG"], **files)
    assert (entry.name, entry.class_id, len(entry.boxes)) == ("a.JPEG", 0, 1)
    assert "without their start, 'ilsvrc/data/cls-loc/val'" in warnings[0]


def test_a_voc_file_goes_with_the_photo_of_its_own_name_before_the_one_inside(tmp_path):
    inside = {"tench/1": "2.jpg", "church/1": "old.jpg", "tench/2": "1.jpg", "export_7": "3.jpg"}
    for number, (name, photo) in enumerate(inside.items()):
        (file := tmp_path / f"voc/{name}.xml").parent.mkdir(parents=True, exist_ok=True)
        file.write_text(VOC.replace("été.jpg", photo).replace(">30<", f">{30 + number}<"))
    photos = ["tench/1.jpg", "church/1.jpg", "tench/2.jpg", "tench/3.jpg"]
    entries, notes = listed(tmp_path / "photos", photos, boxes=tmp_path / "voc")
    rights = {entry.name: [box.corners[2] for box in entry.boxes] for entry in entries}
    assert (rights, notes) == ({name: [30 + at] for at, name in enumerate(photos)}, [])


def test_thousands_may_be_grouped_before_a_decimal_point(tmp_path):
    (tmp_path / "a.csv").write_text('file,x0,y0,x1,y1\na.jpg,1,2,"1,110.25",9')
    assert read_boxes(tmp_path / "a.csv")[0].corners == (1, 2, 1110.25, 9)


@pytest.mark.parametrize("line", ["7 0.5 0.25 0.5 0.5", "7 0.25 0 0.75 0 0.75 0.5\n"])
def test_yolo_boxes_and_polygons_are_shares_of_the_photo(tmp_path, line):
    (file := tmp_path / "labels/tench/1.txt").parent.mkdir(parents=True)
    file.write_text(line)
    (entry,), _ = listed(tmp_path / "images", ["tench/1.jpg"], boxes=tmp_path / "labels")
    expected = np.zeros((8, 8), bool)
    expected[:4, 2:6] = True
    np.testing.assert_array_equal(draw_boxes(entry.boxes, (400, 300), seeing(8)), expected)
    file.write_text("7 10 20 30 40")
    with pytest.raises(InvalidOption, match="line 1 is not a YOLO box"):
        read_boxes(tmp_path / "labels")


def seeing(height, **rest):
    return BUILT_IN["vit_b16"].model_copy(update={"input_size": height, **rest})


def test_boxes_and_masks_land_in_a_cropped_and_oblong_view(tmp_path):
    # 160 x 80 shrinks to 16 x 8, whose middle 8 x 4 is seen: x from 40 to 120, y from 20 to 60.
    spec = seeing(4, input_width=8, crop=Crop(resize=(8, 8), keep_proportions=True))
    expected, marked = np.zeros((4, 8), bool), np.zeros((160, 320), np.uint8)
    expected[1:, :3] = marked[60:, :140] = 1
    Image.fromarray(marked).save(tmp_path / "twice_the_size.png")
    box = Box("a", "", (0, 30, 70, 80), None)
    np.testing.assert_array_equal(draw_boxes([box], (160, 80), spec), expected)
    drawn = draw_mask(tmp_path / "twice_the_size.png", (), (160, 80), spec)
    np.testing.assert_array_equal(drawn, expected)
    with pytest.raises(InvalidOption, match="that the model sees"):
        draw_boxes([Box("a", "", (0, 0, 30, 80), None)], (160, 80), spec)

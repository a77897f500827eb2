import io

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tokencx_core.datasets import Entry
from tokencx_worker.validation import duplicates
from tokencx_worker.validation.duplicates import layout_of, members, near_duplicate_groups
from tokencx_worker.validation.folds import assign_folds, holdout_groups


def scene(rng):
    coarse = Image.fromarray(rng.integers(40, 200, (12, 12, 3), np.uint8))
    return np.asarray(coarse.resize((96, 96), Image.Resampling.BICUBIC))


def test_copies_are_found_however_they_were_saved_and_photos_of_one_class_are_not():
    rng = np.random.default_rng(0)
    photos = [scene(rng) for _ in range(30)]
    features = rng.standard_normal((30, 64), np.float32)
    features[10:20] += 2 * features[29]  # these are of one class
    Image.fromarray(photos[0]).save(jpeg := io.BytesIO(), "JPEG", quality=30)
    copies = [np.asarray(Image.open(jpeg)), photos[1] // 2, photos[2][:, ::-1]]
    features = np.concatenate([features, features[:3] + 0.3 * rng.standard_normal((3, 64))])
    groups = near_duplicate_groups(np.stack([*map(layout_of, photos + copies)]), features)
    assert sorted(part.tolist() for part in members(groups)) == [[0, 30], [1, 31], [2, 32]]


def test_the_search_of_a_large_set_finds_what_comparing_all_pairs_does(monkeypatch):
    rng = np.random.default_rng(0)
    layouts, features = rng.standard_normal((400, 32, 32)), rng.standard_normal((400, 600))
    for rows in (layouts, features):
        rows[350:] = rows[:50] + 0.4 * rng.standard_normal(rows[:50].shape)
    monkeypatch.setattr(duplicates, "_LEAF_SIZE", 32)
    monkeypatch.setattr(duplicates, "_MAX_BYTES_IN_MEMORY", 1000)
    groups = near_duplicate_groups(layouts.astype(np.float16), features.astype(np.float32))
    assert sorted(part.tolist() for part in members(groups)) == [[n, 350 + n] for n in range(50)]


@given(st.lists(st.tuples(st.integers(0, 15), st.sampled_from(["", *"abcdefgh"])), min_size=1))
def test_near_duplicates_and_a_patients_photos_share_a_fold(rows):
    entries = [Entry(None, "", metadata={"patient": own} if own else {}) for _, own in rows]
    copies = np.array([copy for copy, _ in rows])
    folds = assign_folds(np.arange(len(rows)) % 3, holdout_groups(entries, copies, "patient"))
    for key in {value for row in rows for value in row} - {""}:
        assert len({fold for fold, row in zip(folds, rows, strict=True) if key in row}) == 1


def test_every_fold_gets_its_share_of_each_class():
    classes = np.repeat([0, 1, 2], [50, 10, 5])
    folds = assign_folds(classes, np.arange(65), seed=3)
    assert [np.bincount(classes[folds == at]).tolist() for at in range(5)] == [[10, 2, 1]] * 5

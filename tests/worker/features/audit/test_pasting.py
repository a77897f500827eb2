import numpy as np

from tokencx_worker.features.audit.pasting import Cutout, erase, paste, patches_of, widened


def test_a_mask_holds_the_strong_pieces_with_their_fringe_and_no_other_concept():
    maps = np.zeros((3, 8, 8), np.float32)
    maps[0, 1, 1], maps[1, 1, 2], maps[0, 2, 2] = 1, 0.8, 0.3  # one mark, split between two
    maps[0, 6, 6] = 0.3  # faint, and on its own
    maps[0, 1, 3], maps[2, 1, 3] = 0.6, 0.9  # the third concept's
    assert np.argwhere(patches_of(maps, [0, 1])).tolist() == [[1, 1], [1, 2], [2, 2]]
    assert not patches_of(np.zeros_like(maps), [0]).any()


def test_a_paste_changes_the_concepts_patches_and_one_more_all_round():
    maps = np.zeros((1, 4, 6), np.float32)
    maps[0, 0, 5] = 1
    donor, host = np.full((16, 24, 3), 200, np.uint8), np.zeros((16, 24, 3), np.uint8)
    expected = host.copy()
    expected[:8, 16:] = 200
    assert np.array_equal(paste(Cutout(donor, widened(patches_of(maps, [0]))), host), expected)


def test_erasing_leaves_no_trace_of_a_mark_on_a_plain_ground():
    ground = np.full((40, 40, 3), (10, 120, 60), np.uint8)
    marked, patches = ground.copy(), np.zeros((4, 4), bool)
    marked[12:18, 22:28], patches[1, 2] = 255, True
    assert np.abs(erase(Cutout(marked, patches)).astype(int) - ground).max() <= 2

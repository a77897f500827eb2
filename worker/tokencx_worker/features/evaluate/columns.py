"""The scores that a report shows, and how each is read."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Column:
    metric: str
    title: str
    better: int  # 1: high is good; -1: low is good; 0: it describes a map, and ranks none
    meaning: str
    median: bool = False  # for heavy tails; otherwise the mean
    digits: int = 3
    by_photo: bool = True  # otherwise only a set of photos has this score


COLUMNS = {
    "box_pointing": Column("boxes", "Pointing, boxes", 1, "The highest pixel lies in a box."),
    "box_energy": Column("boxes", "Energy, boxes", 1, "The share of |map| in the boxes."),
    "mask_pointing": Column("masks", "Pointing, mask", 1, "The highest pixel lies in the mask."),
    "mask_box_pointing": Column(
        "masks", "Pointing, mask's box", 1, "The highest pixel lies in the mask's tight box."
    ),
    "mask_energy": Column("masks", "Energy, mask", 1, "The share of |map| in the mask."),
    "keypoint_nmi": Column(
        "keypoints",
        "Concepts and parts, NMI",
        1,
        "How well the strongest concept at a keypoint tells its part, from 0 to 1; the mean over "
        "the classes with ten photos or more.",
        by_photo=False,
    ),
    "deletion": Column(
        "curves", "Deletion", -1, "The area under the probability as the highest pixels go."
    ),
    "insertion": Column(
        "curves", "Insertion", 1, "The area under the probability as they enter a blank image."
    ),
    "faithfulness_correlation": Column(
        "faithfulness",
        "Faithfulness correlation",
        1,
        "Pearson's r between the map's sum over 20 random sets of values and the logit's drop.",
    ),
    "faithfulness_estimate": Column(
        "faithfulness",
        "Faithfulness estimate",
        1,
        "The same over groups of values in the map's order, removed one group at a time.",
    ),
    "max_sensitivity": Column(
        "sensitivity",
        "Max-sensitivity",
        -1,
        "The map's largest relative change under three draws of noise; the median photo.",
        median=True,
    ),
    "randomised_correlation": Column(
        "randomisation",
        "Left on random weights",
        -1,
        "|Spearman's r| with the map on shuffled weights. Near 1, the map ignores the model.",
    ),
    "sparseness": Column("sparseness", "Sparseness", 0, "The Gini index of |map|."),
    "wall_ms": Column("cost", "Time, ms", 0, "One map alone; the median photo.", True, 0),
    "cpu_ms": Column("cost", "CPU, ms", 0, "The same in CPU time, over all threads.", True, 0),
}

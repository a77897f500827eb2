"""An audit beside Cleanlab's Datalab on the same photos: the CPU time, and what each one finds.

It needs `pip install "cleanlab[image]"`, which the locked requirements leave out.
"""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from cleanlab import Datalab
from datasets import ClassLabel, Dataset, Features, Image
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict

from benchmarks.quality.audits import Bench, against_usual_group, read_groups
from benchmarks.storing import store

METHOD = (
    "CPU time on one thread, with child processes and without imports, from a folder of photos to "
    "the findings. Both use ResNet-18. Datalab is given its features and the five-fold predictions "
    "of a logistic regression, and runs all its default checks. The audit is of a linear probe, "
    "whose fitting is not counted, in an empty cache, and writes its report. It suggests no names. "
    "A counter-example is a photo outside its class's usual group; its label is right."
)


def cpu_seconds() -> float:
    return sum(os.times()[:4])


@torch.no_grad()
def with_datalab(folder: Path, against: set[str]) -> dict[str, Any]:
    started, paths = cpu_seconds(), sorted(folder.glob("*/*"))
    names, labels = np.unique([path.parent.name for path in paths], return_inverse=True)
    columns = Features(image=Image(), label=ClassLabel(names=names.tolist()))
    photos = Dataset.from_dict({"image": [*map(str, paths)], "label": labels}, columns)
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    batches = ([prepare(own.convert("RGB")) for own in part["image"]] for part in photos.iter(8))
    features = torch.cat([network(torch.stack(batch)) for batch in batches]).numpy()
    head = LogisticRegression(max_iter=1000)
    chances = cross_val_predict(head, features, labels, method="predict_proba")
    lab = Datalab(photos, label_name="label", image_key="image")
    lab.find_issues(features=features, pred_probs=chances)
    seconds, summary = cpu_seconds() - started, lab.get_issue_summary()
    counts = dict(zip(summary.issue_type, map(int, summary.num_issues), strict=True))
    correlations = lab.get_info("spurious_correlations")
    scores = correlations["correlations_df"]
    doubted = [paths[at] for at in np.flatnonzero(lab.get_issues("label").is_label_issue)]
    return {
        "cpu_seconds": round(seconds, 1),
        "issues": {kind: count for kind, count in counts.items() if count},
        "spurious_correlations": [*scores.property[scores.score < correlations["threshold"]]],
        "counter_examples_called_wrong_labels": len(
            against & {str(path.relative_to(folder)) for path in doubted}
        ),
    }


def with_tokencx(data: Path, folder: Path, against: set[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as work:
        bench = Bench(data, Path(work), "resnet18", [])
        model, started = bench.probe("probe", folder), cpu_seconds()
        audit = bench.audit(model, folder)
        seconds = cpu_seconds() - started
    assert audit.data
    doubted = {one.path for one in audit.data.doubtful_labels}
    listed = {*audit.slices[0].against} if audit.slices else set()
    return {
        "cpu_seconds": round(seconds, 1),
        "status": audit.status,
        "issues": {
            "label": len(doubted),
            "near_duplicate": sum(map(len, audit.data.near_duplicates)),
            "against_the_top_slice": len(listed),
        },
        "counter_examples_against_the_top_slice": len(against & listed),
        "counter_examples_called_wrong_labels": len(against & doubted),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("sets", nargs="+", choices=["styles", "xrays", "skin"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in options.sets:
        folder = options.data.resolve() / "biased" / name / "train"
        against = against_usual_group(read_groups(folder.parent), "train")
        row = {
            "photos": len([*folder.glob("*/*")]),
            "counter_examples": len(against),
            "datalab": with_datalab(folder, against),
            "tokencx": with_tokencx(options.data, folder, against),
        }
        print(name, row)
        store("datalab", {"method": METHOD, name: row})


if __name__ == "__main__":
    main()

"""What a training script leaves: a folder of checkpoints, and its settings inside each."""

import argparse
import re
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from tokencx_core.errors import UnsupportedModel, option
from tokencx_worker.models.configs import read_json
from tokencx_worker.models.importers.named import is_timm_name
from tokencx_worker.models.importers.parts import listed
from tokencx_worker.models.weight_files import SUFFIXES

ADAPTER_CONFIG = "adapter_config.json"

_USUAL = "model.safetensors", "pytorch_model.bin"
_NO_WEIGHTS = re.compile(r"training_args|optimizer|scheduler|scaler|rng_state|adapter_model|\.")
_HEAD = re.compile(r"(.*[_-])?(head|classifier)([_-]weights)?\.", re.IGNORECASE)


def choose_folder(folder: Path) -> tuple[Path, list[str]]:
    """The folder itself; or, of a Trainer's output without a final model, its best checkpoint."""
    steps = {
        int(found[1]): path
        for path in folder.iterdir()
        if path.is_dir() and (found := re.fullmatch(r"checkpoint-([0-9]+)", path.name))
        if _candidates(path) or (path / ADAPTER_CONFIG).is_file()
    }
    if not steps or _candidates(folder) or (folder / ADAPTER_CONFIG).is_file():
        return folder, []
    last = steps[max(steps)]
    said = read_json(last / "trainer_state.json").get("best_model_checkpoint") or last.name
    best = folder / PureWindowsPath(str(said)).name  # which splits at either slash
    chosen, why = (best, "best") if best in steps.values() and said != last.name else (last, "last")
    return chosen, [f"{chosen.name}, the run's {why}, is used. For another, name its folder."]


def choose_files(folder: Path, name: str) -> tuple[list[Path], list[str]]:
    """The files that hold a folder's network, but for `head_file`, and notes on the choice."""
    for usual in _USUAL:
        if (folder / usual).is_file():
            return [folder / usual], []
        if shards := read_json(folder / f"{usual}.index.json").get("weight_map"):
            files = [folder / Path(file).name for file in sorted(set(shards.values()))]
            if missing := [file.name for file in files if not file.is_file()]:
                raise UnsupportedModel(f"{name} lacks the shard {listed(missing)}; copy it there.")
            return files, []
    files = [file for file in _candidates(folder) if file != head_file(folder)]
    if not files and not (folder / ADAPTER_CONFIG).is_file():  # Lightning's lie deeper
        files = sorted(folder.glob("**/checkpoints/*.ckpt"))
    files = [file for file in files if file.suffix == ".safetensors"] or files
    best = [file for file in files if "best" in file.name.lower()]
    if len(files) < 2:
        return files, []
    if len(best) == 1:
        return best, [
            f"Of {len(files)} checkpoints, {best[0].name} is used. Name another to use it."
        ]
    raise UnsupportedModel(
        f"{name} holds {len(files)} checkpoints; name one of them with {option('from')}: "
        f"{listed(str(file) for file in files)}."
    )


def head_file(folder: Path) -> Path | None:
    """A file such as `head.pt` beside the backbone's."""
    files = _candidates(folder)
    heads = [file for file in files if _HEAD.match(file.name)]
    return heads[0] if len(heads) == 1 < len(files) else None


def _candidates(folder: Path) -> list[Path]:
    files = (file for file in folder.iterdir() if file.suffix.lower() in SUFFIXES)
    return sorted(file for file in files if file.is_file() and not _NO_WEIGHTS.match(file.name))


def config_of(saved: Mapping[str, Any]) -> dict[str, Any]:
    """As timm's config.json, from what timm's `train.py`, Lightning or a script has saved."""
    settings: dict[str, Any] = {}
    for name in "hyper_parameters", "args", "config":
        value = saved.get(name)
        value = vars(value) if isinstance(value, argparse.Namespace) else value
        settings |= value if isinstance(value, Mapping) else {}
    settings |= {name: value for name, value in saved.items() if name != "model"}
    config: dict[str, Any] = {}
    for name in "class_to_idx", "id2label", "class_names", "classes", "label_names":
        if isinstance(labels := settings.get(name), list | tuple | dict) and labels:
            by_label = name == "class_to_idx" and isinstance(labels, dict)
            config["label_names"] = {v: k for k, v in dict(labels).items()} if by_label else labels
    names = (
        settings.get(key) for key in ("model", "model_name", "arch", "architecture", "backbone")
    )
    if not (architecture := next(filter(is_timm_name, names), None)):
        return config
    arguments = dict(settings.get("model_kwargs") or {})
    own = {key: settings.get(key) for key in ("mean", "std", "crop_pct", "interpolation")}
    if isinstance(side := settings.get("img_size"), int):
        own["input_size"] = [3, side, side]
    if isinstance(size := settings.get("input_size"), list | tuple):
        own["input_size"] = size
    if settings.get("bn_eps"):
        arguments["bn_eps"] = settings["bn_eps"]
    return config | {
        "trained_as": architecture,
        "model_args": arguments,
        "global_pool": settings.get("gp"),
        "pretrained_cfg": {key: value for key, value in own.items() if value},
    }

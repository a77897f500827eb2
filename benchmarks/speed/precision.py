"""An explanation's CPU time in each precision, in float32 forward passes of timm's own model.

DATA holds `val/`. The figures are stored under the instructions that this run could use. To measure
AVX2 alone on a newer processor, set ONEDNN_MAX_CPU_ISA=AVX2, MKL_ENABLE_INSTRUCTIONS=AVX2 and
ATEN_CPU_CAPABILITY=avx2.
"""

import argparse
import statistics
import time
from functools import partial
from pathlib import Path

import torch

from benchmarks.real import SPEC, pixels_of, real_vit, starter
from benchmarks.storing import store
from benchmarks.timing import race
from tokencx_worker.engine.plain import Engine
from tokencx_worker.engine.tuned.checked import int8_engine
from tokencx_worker.engine.tuned.int8 import has_bfloat16, weight_levels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    torch.set_num_threads(1)
    vit, bank = real_vit(), starter("imagenet")
    pixels = pixels_of([min(options.data.glob("val/*/*"))])
    asked = pixels, torch.tensor([[-1]]), bank, bank.block
    contenders = {
        "forward": partial(torch.inference_mode()(vit.network), vit.normalise(pixels).contiguous()),
        "exact": partial(Engine(vit).explain, *asked),
        "fast": partial(int8_engine(vit, 1, bank.block).explain, *asked),
    }
    times = race(contenders, options.rounds, clock=time.process_time)
    forward = times.pop("forward")
    figures: dict[str, object] = {"forward_ms": round(statistics.median(forward))}
    for name, own in times.items():
        ratios = [mine / theirs for mine, theirs in zip(own, forward, strict=True)]
        low, median, high = (round(each, 3) for each in statistics.quantiles(ratios, n=4))
        figures[name] = {"value": median, "quartiles": [low, high]}
    extensions = ["VNNI"] * (weight_levels() == 127) + ["bfloat16"] * has_bfloat16()
    instructions = " and ".join(extensions) or "AVX2 alone"
    print(instructions, figures)
    method = (
        f"{SPEC.name} with its bundled bank, one photo at a time on one thread. The median over "
        f"{options.rounds} interleaved rounds of an explanation's CPU time, divided by that of "
        "timm's float32 forward pass with the same instructions."
    )
    store("precision", {"method": method, f"with {instructions}": figures})


if __name__ == "__main__":
    main()

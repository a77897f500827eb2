"""Every photo of some folders through one real server: its answers and its resident memory."""

import argparse
import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from benchmarks.real import server
from benchmarks.timing import resident_mb
from tokencx_core.datasets import list_photos


def all_finite(value: object) -> bool:
    """A NaN would arrive as null."""
    if isinstance(value, list):
        return all(map(all_finite, value))
    return isinstance(value, int | float) and math.isfinite(value)


def verdict(client: httpx.Client, path: Path) -> str:
    response = client.post("/explain", content=path.read_bytes())
    if response.status_code != 200:
        return f"{response.status_code} for {path.name}"
    (item,) = response.json()["explanations"]
    numbers = [item[key] for key in ("probability", "logit", "explained_variance", "saliency")]
    numbers += [[c["score"], c["share"], c["heatmap"]] for c in item["concepts"]]
    return "200 and finite" if all_finite(numbers) else f"not finite for {path.name}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--callers", type=int, default=4)
    options = parser.parse_args()
    with (
        server() as (url, pid),
        httpx.Client(base_url=url, timeout=300, trust_env=False) as client,
        ThreadPoolExecutor(options.callers) as callers,
    ):
        print(f"Ready: {resident_mb(pid=pid):.0f} MB")
        for folder in options.folders:
            verdicts: Counter[str] = Counter()
            paths = [entry.path for entry in list_photos(folder).entries]
            for result in callers.map(lambda path: verdict(client, path), paths):
                verdicts[result] += 1
                if verdicts.total() % 100 == 0:
                    print(f"After {verdicts.total()}: {resident_mb(pid=pid):.0f} MB", flush=True)
            print(f"{folder.name}: {dict(verdicts)}; peak {resident_mb('VmHWM', pid):.0f} MB")


if __name__ == "__main__":
    main()

"""The CPU time of a plain `POST /explain`, here and in another checkout. Linux only.

Both servers run side by side with their own default bank, and answer the same photos in turn.
"""

import argparse
import os
import statistics
from pathlib import Path

import httpx

from benchmarks.real import server


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def cost(url: str, pid: int, photo: Path) -> float:
    start = cpu_seconds(pid)
    httpx.post(f"{url}/explain", content=photo.read_bytes(), timeout=120).raise_for_status()
    return cpu_seconds(pid) - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("checkout", type=Path)
    options = parser.parse_args()
    photos = sorted(options.data.glob("val/*/*"))[::8]
    with server(options.checkout) as other, server() as own:
        _, *pairs = [(cost(*other, photo), cost(*own, photo)) for photo in photos]
    there, here = (1000 * statistics.mean(side) for side in zip(*pairs, strict=True))
    ratios = statistics.quantiles([new / old for old, new in pairs], n=4)
    print(f"{len(pairs)} photos: {here:.0f} ms here and {there:.0f} ms there")
    print(f"the ratio's quartiles: {', '.join(f'{ratio:.2f}' for ratio in ratios)}")


if __name__ == "__main__":
    main()

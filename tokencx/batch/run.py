"""Keeps several photos in flight, so that the worker batches them, and reports them in order."""

import asyncio
from collections import deque
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from tokencx.batch import backends
from tokencx.batch.files import Item, json_line, list_photos, without_clashes
from tokencx.cli.terminal import complain, say
from tokencx_api.explainer import Result
from tokencx_api.formats import FORMATS
from tokencx_api.uploads import check_size
from tokencx_core.errors import DamagedImage, NotAnImage, NotFound, TooLarge
from tokencx_core.schemas import ExplainOptions
from tokencx_core.settings import Settings

_IN_FLIGHT = 8


async def explain_paths(
    paths: Sequence[Path],
    options: ExplainOptions,
    settings: Settings,
    *,
    out: Path | None,
    url: str | None,
) -> bool:
    """False if a photo was skipped. An error that is not one photo's own ends the run."""
    items, complete = _gather(paths)
    if not items:
        return False
    if out:
        await asyncio.to_thread(out.mkdir, parents=True, exist_ok=True)
        items = list(without_clashes(items, out))
    arguments = options, settings, out is not None
    async with backends.on_server(url, *arguments) if url else backends.here(*arguments) as explain:
        done = await _explain_all(items, explain, settings, out)
    say(f"Explained {done} of {len(items)} photos" + (f" into {out}" if out else ""))
    return complete and done == len(items)


def _gather(paths: Sequence[Path]) -> tuple[list[Item], bool]:
    items: dict[Path, Item] = {}
    complete = True
    for path in paths:
        found = list_photos(path) if path.exists() else []
        if not found:
            cause = "The folder holds no photos." if path.exists() else "No such file or folder."
            complain(f"{path}: {cause}")
            complete = False
        for item in found:
            items.setdefault(item.path.absolute(), item)
    return list(items.values()), complete


async def _explain_all(
    items: Sequence[Item], explain: backends.Explain, settings: Settings, out: Path | None
) -> int:
    async def explain_file(path: Path) -> Result:
        return await explain(await asyncio.to_thread(_read, path, settings.max_image_bytes))

    started = ((item, asyncio.create_task(explain_file(item.path))) for item in items)
    window = deque(islice(started, min(_IN_FLIGHT, settings.max_queue)))
    done = 0
    try:
        while window:
            item, task = window.popleft()
            try:
                result = await task
            except (NotFound, NotAnImage, DamagedImage, TooLarge) as error:
                complain(f"{item.path}: {error.detail}")
            else:
                await asyncio.to_thread(_write, item, result, out)
                done += 1
            window.extend(islice(started, 1))
    finally:
        for _, task in window:
            task.cancel()
        await asyncio.gather(*(task for _, task in window), return_exceptions=True)
    return done


def _read(path: Path, max_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise NotFound(f"The file cannot be read: {error.strerror}.") from None
    if not data:
        raise NotAnImage("The file is empty.")
    check_size(len(data), max_bytes)
    return data


def _write(item: Item, result: Result, out: Path | None) -> None:
    line = json_line(item.path, result.answer)
    if out:
        (out / item.name).parent.mkdir(parents=True, exist_ok=True)
        (out / f"{item.name}.json").write_text(line + "\n", "utf-8")
        (out / f"{item.name}.png").write_bytes(FORMATS["png"].render(result, ExplainOptions()))
    print(line, flush=True)

"""A folder run: keeps two groups of photos in flight, and reports them in order."""

import asyncio
import json
import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from tokencx.batch import backends
from tokencx.batch.exports import OutputFolder, write_exports
from tokencx.batch.files import PhotoFile, without_clashes
from tokencx.batch.grouping import GROUP_BYTES, GROUP_PHOTOS, GROUPS_AT_ONCE
from tokencx.batch.records import Recorder
from tokencx.cli.terminal import complain, progress_bar, say
from tokencx.client.inputs import PHOTO_ERRORS
from tokencx_core.datasets import Dataset, join, list_photos
from tokencx_core.errors import InvalidOption, option
from tokencx_core.images.files import size_of
from tokencx_core.regions import with_known_classes
from tokencx_core.schemas.options import ModelOptions
from tokencx_core.settings import Settings
from tokencx_core.storage.buckets import local_path

_LISTED = 20


async def explain_paths(
    paths: Sequence[Path],
    options: ModelOptions,
    settings: Settings,
    *,
    output: OutputFolder | None,
    url: str | None,
) -> bool:
    """False if a photo was skipped. An error that is not one photo's own ends the run."""
    if output:
        local_path("out", output.folder)
    if not (parts := _gather(paths)):
        return False
    photos, complete = join(parts), len(parts) == len(paths)
    for note in photos.notes:
        say(f"note: {note}")
    for path, error in photos.unreadable.items():
        complain(f"{path}: {error.detail}")
    items = [PhotoFile(entry.path, Path(entry.relative)) for entry in photos.entries]
    if output:
        if output.folder.is_file():
            raise InvalidOption(f"{option('out')} {output.folder} is a file; name a folder.")
        await asyncio.to_thread(output.folder.mkdir, parents=True, exist_ok=True)
        items = list(without_clashes(parts, output.folder))
    place = (
        backends.on_server(url, options, settings)
        if url
        else backends.in_process(options, settings)
    )
    async with place as backend:
        if output:
            output = replace(output, options=with_known_classes(output.options, backend.classes))
        recorder = Recorder(backend, settings, output)
        # In a terminal the lines would bury the progress, and the folder has them all.
        quiet = output is not None and sys.stdout.isatty()
        skipped = await _explain_all(items, recorder, quiet)
    done = [item for item in items if item.path not in skipped]
    skipped |= {path: error.detail for path, error in photos.unreadable.items()}
    if output:
        folders = [part.folder for part in parts]
        complete &= await asyncio.to_thread(write_exports, output, folders, done, skipped)
    say(
        f"Explained {len(done)} of {len(items)} photos"
        + (f" into {output.folder}" if output else "")
        + (f" ({recorder.resumed} from an earlier run)" if recorder.resumed else "")
    )
    if skipped:
        more = f" and {len(skipped) - _LISTED} more" if len(skipped) > _LISTED else ""
        say(f"Could not read {', '.join(map(str, islice(skipped, _LISTED)))}{more}")
    return complete and not skipped


def _gather(paths: Sequence[Path]) -> list[Dataset]:
    """A path that stands for no photo is reported, and the others go on."""
    parts = []
    for path in paths:
        try:
            parts.append(list_photos(path))
        except InvalidOption as error:
            complain(error.message)
    return parts


async def _explain_all(
    items: Sequence[PhotoFile], recorder: Recorder, quiet: bool
) -> dict[Path, str]:
    """The photos that were skipped, and why."""
    upcoming = deque(items)
    window: deque[tuple[PhotoFile, int, asyncio.Task[str]]] = deque()

    def fill_window() -> None:
        """Photos in flight are held in memory, so their bytes are bounded too."""
        room = GROUPS_AT_ONCE * GROUP_BYTES - sum(size for _, size, _ in window)
        while upcoming and room > 0 and len(window) < GROUPS_AT_ONCE * GROUP_PHOTOS:
            room -= (size := size_of((item := upcoming.popleft()).path))
            window.append((item, size, asyncio.create_task(recorder.line(item))))

    skipped = {}
    try:
        with progress_bar("Photos") as show:
            for done in range(1, len(items) + 1):
                fill_window()
                item, _, task = window.popleft()
                try:
                    line = await task
                except PHOTO_ERRORS as error:
                    skipped[item.path] = error.detail
                    complain(f"{item.path}: {error.message}")
                else:
                    if not quiet:
                        print(line, flush=True)
                    if len(items) == 1:
                        for explanation in json.loads(line)["explanations"]:
                            say(explanation["summary"])
                show(done, len(items), "photos", "")
    finally:
        for *_, task in window:
            task.cancel()
        await asyncio.gather(*(task for *_, task in window), return_exceptions=True)
    return skipped

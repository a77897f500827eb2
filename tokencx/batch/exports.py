"""The files that cover a whole run. They are made from its records, one photo at a time."""

import hashlib
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from urllib.parse import quote

from tokencx.batch.files import (
    SCORES_FILE,
    PhotoFile,
    other_records,
    read_record,
    with_room_for_suffix,
)
from tokencx.batch.tables import SCORE_COLUMNS, score_rows
from tokencx.cli.terminal import complain, say
from tokencx_core.datasets.listing import common_folder, full_path, steps
from tokencx_core.errors import InvalidOption, NotFound, TooLarge
from tokencx_core.exports import labelme
from tokencx_core.exports.formats import FORMATS
from tokencx_core.exports.spreadsheets import table
from tokencx_core.images.files import first_bytes
from tokencx_core.regions import Labeled, find_regions, why_not_drawn
from tokencx_core.schemas.answer import ExplainAnswer
from tokencx_core.schemas.options import RegionOptions
from tokencx_core.storage.buckets import is_url
from tokencx_core.writes import write_atomically

_EXPORTS_STAMP = ".tokencx-exports"  # a version, and a digest of the records behind the exports


@dataclass(frozen=True)
class OutputFolder:
    folder: Path
    formats: tuple[str, ...]
    options: RegionOptions
    image_url: str | None

    @classmethod
    def of(
        cls, folder: Path, formats: Sequence[str], options: RegionOptions, image_url: str | None
    ) -> "OutputFolder":
        names = [n.strip().lower().replace("-", "_") for given in formats for n in given.split(",")]
        for name in names:
            if name not in (*FORMATS, "csv"):  # the CSV, like the JSON, is always written
                raise InvalidOption(f"There is no format {name[:80]!r}; use {', '.join(FORMATS)}.")
        return cls(folder, tuple(dict.fromkeys(names)), options, image_url)

    @property
    def has_regions(self) -> bool:
        return any(name in FORMATS and FORMATS[name].export for name in self.formats)

    def record(self, item: PhotoFile) -> Path:
        return self.folder / f"{item.name}.json"

    def answer(self, item: PhotoFile) -> ExplainAnswer:
        if (answer := read_record(self.record(item))) is None:
            raise NotFound(f"{self.record(item)} changed during the run; run the command again.")
        return answer


def write_exports(
    output: OutputFolder,
    folders: Sequence[Path],
    done: Sequence[PhotoFile],
    skipped: Mapping[Path, str],
) -> bool:
    """False if a photo had to be left out."""
    _write_scores(output, done, skipped)
    _set_aside_outdated(output, done)
    listing = output.folder / "tokencx-skipped.csv"
    listing.unlink(missing_ok=True)
    if skipped:
        causes = [(str(path), cause) for path, cause in skipped.items()]
        write_atomically(listing, table(("path", "error"), causes))

    root, left_out = common_folder([*map(full_path, folders)]), set[Path]()
    undrawn: dict[str, set[Path]] = {}  # by the reason

    def labeled(item: PhotoFile, name: str) -> Iterator[Labeled]:
        answer = output.answer(item)
        for found in answer.explanations:
            if why := why_not_drawn(found, answer, output.options):
                undrawn.setdefault(why, set()).add(item.path)
        try:
            yield Labeled(name, answer, find_regions(answer, output.options))
        except TooLarge as error:
            left_out.add(item.path)
            complain(f"{item.path}: {error.detail}")

    for name in output.formats:
        if name == "labelme":
            for item, file in _labelme_files(output.folder / name, root, done):
                place = str(path := full_path(item.path))
                place = place if is_url(path) else os.path.relpath(path, file.parent.resolve())
                for photo in labeled(item, place):
                    file.parent.mkdir(parents=True, exist_ok=True)
                    write_atomically(file, labelme.export([photo], output.options.shape))
        elif name in FORMATS and (export := FORMATS[name].export):
            photos = (
                p for item in done for p in labeled(item, _known_as(item, root, name, output))
            )
            write_atomically(_export_file(output, name), export(photos, output.options.shape))
    for why, paths in undrawn.items():
        say(f"note: In {len(paths)} of {len(done)} photos, a class got no region, since {why}.")
    return not left_out


def _write_scores(
    output: OutputFolder, done: Sequence[PhotoFile], skipped: Collection[Path]
) -> None:
    """The table covers this run's photos, and those that earlier runs put into the folder."""
    file, now = output.folder / SCORES_FILE, {*skipped, *(item.path for item in done)}
    earlier = other_records(output.folder, {*map(output.record, done)}) if file.exists() else ()
    answers = chain(
        ((path, answer) for path, answer in earlier if path not in now),
        ((item.path, output.answer(item)) for item in done),
    )
    rows = (row for path, answer in answers for row in score_rows(path, answer))
    write_atomically(file, table(SCORE_COLUMNS, rows))


def _set_aside_outdated(output: OutputFolder, done: Sequence[PhotoFile]) -> None:
    """Rename the exports that this run does not write, if they came from other answers."""
    exports = {name: _export_file(output, name) for name, its in FORMATS.items() if its.export}
    exports.pop("labelme", None)  # it has a file for each photo
    if not any(name in output.formats or file.exists() for name, file in exports.items()):
        return
    records = hashlib.sha256()
    for item in done:
        records.update(output.record(item).read_bytes())
    stamp, stamp_file = f"1 {records.hexdigest()}".encode(), output.folder / _EXPORTS_STAMP
    if stamp_file.exists() and stamp_file.read_bytes() == stamp:
        return
    for name, file in exports.items():
        if name not in output.formats and file.exists():
            renamed = file.replace(file.with_suffix(f".outdated{file.suffix}"))
            say(f"{file.name} came from other photos or answers, and is now {renamed.name}.")
    write_atomically(stamp_file, stamp)


def _export_file(output: OutputFolder, format: str) -> Path:
    return output.folder / f"tokencx-{format}{FORMATS[format].suffix}"


def _below(item: PhotoFile, root: Path) -> str:
    path = full_path(item.path)
    return "/".join(path.parts[len(root.parts) :] if root.parts else steps(path))


def _known_as(item: PhotoFile, root: Path, format: str, output: OutputFolder) -> str:
    relative = _below(item, root)
    if format != "label_studio":
        return relative
    if url := output.image_url:
        is_web = url.startswith(("/", "http:", "https:"))  # a bucket's keys are not escaped
        name = quote(os.fsencode(relative)) if is_web else relative
        return f"{url}{name}" if url.endswith(("/", "=")) else f"{url}/{name}"
    if is_url(item.path):  # Label Studio reads it through its own cloud storage
        return str(item.path)
    return f"/data/local-files/?d={quote(os.fsencode(full_path(item.path).as_posix().lstrip('/')))}"


def _labelme_files(
    folder: Path, root: Path, done: Sequence[PhotoFile]
) -> Iterator[tuple[PhotoFile, Path]]:
    """LabelMe looks for a photo's stem. A file that a person has saved since is never replaced."""
    taken, kept, ours = set(), 0, labelme.UNCORRECTED_START
    for item in done:
        photo = folder / _below(item, root)
        file = Path(f"{with_room_for_suffix(photo.with_suffix(''))}.json")
        if str(file).casefold() in taken:
            file = Path(f"{with_room_for_suffix(photo)}.json")
        taken.add(str(file).casefold())
        if os.path.lexists(file) and first_bytes(file, len(ours)) != ours:
            kept += 1
        else:
            yield item, file
    if kept:
        say(f"Kept {kept} corrected LabelMe files in {folder}")

"""The record of one photo, and the dataset that holds such records."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tokencx_core.datasets.boxes import Box
from tokencx_core.datasets.keypoints import Keypoint
from tokencx_core.datasets.splits import Split
from tokencx_core.datasets.storage import InMemory, StoredImage
from tokencx_core.errors import InvalidOption, TokencxError
from tokencx_core.images.decoding import Photo, decode
from tokencx_core.images.prefetch import read_ahead
from tokencx_core.storage.parquet import Shard
from tokencx_core.text import printable


@dataclass(eq=False, slots=True)
class Entry:
    """One photo of a dataset, with everything that is known about it.

    Entries compare and hash by identity, so they can be dictionary keys.

    Attributes:
        source: Where the image is kept.
        relative: Its unique name in the dataset: the path below the dataset's folder, with slashes.
        labels: Its classes, as the user's folders or tables spell them.
        class_ids: Its classes as indices of a model's classes, if the reader was given a model's.
        split: The part of the dataset that it belongs to, if the dataset has splits.
        class_folder: The folder that its label comes from, unless a table gave the label.
        boxes: The bounding boxes of its objects.
        mask: The image file that marks its object's pixels.
        keypoints: The marked positions of its object's parts.
        metadata: The other columns of its row in the label table and in the table of groups, by
            heading. Empty cells are left out.
        is_negative: It is labelled as showing none of the classes, as by a row of zeros.
    """

    source: StoredImage | InMemory
    relative: str
    labels: tuple[str, ...] = ()
    class_ids: tuple[int, ...] = ()
    split: Split | None = None
    class_folder: Path | None = None
    boxes: list[Box] = field(default_factory=list)
    mask: Path | None = None
    keypoints: tuple[Keypoint, ...] = ()
    metadata: Mapping[str, str] = field(default_factory=dict)
    is_negative: bool = False

    @property
    def name(self) -> str:
        """`relative` as valid UTF-8, for JSON and reports."""
        return printable(self.relative)

    @property
    def location(self) -> str:
        """The photo's whole path or URL, for messages and for lists that users open."""
        return self.source.location

    @property
    def path(self) -> Path:
        """`location` as a path. It need not be a file on disk, so use `read` to open it."""
        return self.source.path if isinstance(self.source, StoredImage) else Path(self.location)

    @property
    def class_id(self) -> int | None:
        """The first of `class_ids`, or None for an unlabelled photo."""
        return self.class_ids[0] if self.class_ids else None

    def read(self, max_bytes: int | None = None) -> bytes:
        """Return the bytes of the photo's file. An image in memory has none."""
        if isinstance(self.source, InMemory):
            raise InvalidOption(f"{self.location} is in memory, and this step needs image files.")
        return self.source.read(max_bytes)

    def decode(
        self,
        *,
        max_pixels: int,
        max_bytes: int | None,
        at_least: int | None = None,
        bit_depth: int | None = None,
    ) -> Photo:
        """Read the photo's file and decode it. The arguments are those of `images.decode`."""
        return decode(
            self.read(max_bytes), max_pixels=max_pixels, at_least=at_least, bit_depth=bit_depth
        )

    def digest(self) -> str:
        """Return a hash of the photo's content, or "" if it cannot be read. It is not cached."""
        return self.source.digest()


def prefetched(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Yield the entries, while the next ones are fetched from their bucket if they lie in one."""
    return read_ahead(
        entries, lambda e: e.source.path if isinstance(e.source, StoredImage) else None
    )


@dataclass
class Dataset:
    """Photos from folders, tables or memory, and what the reader decided about them.

    Attributes:
        sources: The folders, tables or files that the user named.
        folder: Where each entry's `relative` starts. With several sources, the first one's.
        entries: The photos, sorted by path, or in the order of the list that names them.
        unreadable: The subfolders and listed photos that could not be read, with the cause.
        notes: What the reader assumed or left out, in sentences for the user. `by_class` and
            `by_label` add to them.
        tables: The tables that were found among the photos.
        shards: The Parquet files whose rows are the photos, if there are such.
    """

    sources: tuple[Path, ...]
    folder: Path
    entries: list[Entry]
    unreadable: dict[Path, TokencxError] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    tables: list[Path] = field(default_factory=list)
    shards: list[Shard] = field(default_factory=list)

    @classmethod
    def in_memory(cls, entries: Sequence[Entry], name: str = "the dataset") -> "Dataset":
        """Wrap entries that the caller made. `name` is what messages call them."""
        return cls((Path(name),), Path(name), list(entries))

    def __str__(self) -> str:
        return ", ".join(map(str, self.sources))

    @property
    def columns(self) -> list[str]:
        """The headings of the entries' metadata, in the order of their tables."""
        return list(dict.fromkeys(column for entry in self.entries for column in entry.metadata))

    def refusal(self, cause: str) -> InvalidOption:
        """Return an error that gives the cause and then the notes, which often explain it."""
        return InvalidOption(" ".join([cause, *self.notes]))

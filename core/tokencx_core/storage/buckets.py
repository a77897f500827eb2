"""URLs such as `s3://bucket/photos` as paths, so that they pass wherever a folder does."""

import errno
import io
import os
import re
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self
from urllib.parse import unquote

from tokencx_core.errors import BucketUnreachable, InvalidOption, option
from tokencx_core.storage.requests import request
from tokencx_core.storage.spool import SPOOL

_SCHEME = re.compile(r"[a-z][a-z0-9+_-]+:", re.IGNORECASE)
_CHAIN = re.compile(r"::\w+:/")
_QUERY = re.compile(r"\?[\w-]+=")
_SECRET = re.compile(r"(?<=://)[^/]*:[^@]*@|\?.*(sig|token|key|credential)[\w-]*=.*", re.IGNORECASE)
# What the file systems call a value that changes with an object's content.
_VERSIONS = ("ETag", "etag", "generation", "blob_id", "LastModified", "mtime", "created")

if TYPE_CHECKING:
    _NativePath = Path
else:
    _NativePath = type(Path())


class Status(NamedTuple):
    is_folder: bool
    size: int = 0
    version: str = ""

    @classmethod
    def of(cls, info: Mapping[str, Any]) -> "Status":
        version = next(filter(None, map(info.get, _VERSIONS)), "")
        return cls(info["type"] == "directory", info.get("size") or 0, str(version).strip('"'))


class BucketPath(_NativePath):
    """An object or a prefix in a bucket. Make one with `as_path`.

    Its first two parts are the protocol and the bucket. It joins, compares and prints like any
    path. Of the methods that touch the disk, only those below reach the bucket, and they raise
    `BucketUnreachable` rather than report that something is absent.
    """

    listed: Status | None = None  # what a listing said of it, which saves a request

    def __str__(self) -> str:
        scheme, *rest = self.parts or ("",)
        return f"{scheme}//{'/'.join(rest)}" if _SCHEME.fullmatch(scheme) else super().__str__()

    def absolute(self) -> Self:
        return self

    def resolve(self, strict: bool = False) -> Self:
        """Remove each `..` with the part before it. One that would leave the bucket stays."""
        parts: list[str] = []
        for part in self.parts:
            if part == ".." and len(parts) > 2 and parts[-1] != "..":
                parts.pop()
            else:
                parts.append(part)
        return self if len(parts) == len(self.parts) else type(self)(*parts)

    @property
    def is_plain(self) -> bool:
        """Whether it is a URL that no library or server could take for another place."""
        has_bucket = len(self.parts) > 1 and _SCHEME.fullmatch(self.parts[0])
        steps = re.split(r"[/\\]", unquote(url := str(self)))
        is_odd = ".." in steps or re.search("[\0\ud800-\udfff]", url) or _QUERY.search(url)
        return bool(has_bucket) and not is_odd

    @property
    def url(self) -> str:
        """The URL to request. Every request goes through this check."""
        if not (path := self.resolve()).is_plain:
            raise FileNotFoundError(errno.ENOENT, "No object can be read by this name", str(self))
        return str(path)

    def status(self) -> Status | None:
        """Return its kind, size and version, or None if it does not exist."""
        if self.listed:
            return self.listed
        try:
            try:
                return Status.of(request(url := self.url, lambda fs: fs.info(url)))
            except PermissionError:  # a policy for `photos/*` does not cover the key `photos`
                return Status(is_folder=True) if self._list() else None
        except (FileNotFoundError, NotADirectoryError):
            return None
        except PermissionError:
            raise BucketUnreachable(
                f"Access to {self} is denied; check the credentials, and that they may list and "
                "read it."
            ) from None

    def exists(self, *, follow_symlinks: bool = True) -> bool:
        return self.status() is not None

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return (status := self.status()) is not None and status.is_folder

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return (status := self.status()) is not None and not status.is_folder

    def iterdir(self) -> Generator[Self, None, None]:
        yield from self._list()

    def children(self) -> list[Self]:
        """Return what lies right below this prefix, from all pages of its listing, by name."""
        try:
            return self._list()
        except PermissionError:
            self._blame_credentials()
            raise

    def _blame_credentials(self) -> None:
        """Raise `BucketUnreachable` if access is denied to more than this one object or prefix."""
        (self.parent if len(self.parts) > 2 else self).status()

    def _list(self) -> list[Self]:
        url, found = self.url, []
        own, infos = request(url, lambda fs: (fs._strip_protocol(url), fs.ls(url, detail=True)))
        for info in infos:
            folder, _, name = info["name"].rstrip("/").rpartition("/")
            # A console makes an empty object to stand for the folder itself.
            if folder == own.rstrip("/") and name not in ("", ".", ".."):
                found.append(child := self / name)
                child.listed = Status.of(info)
        return sorted(found, key=lambda child: child.name)

    def fetch(self, start: int = 0, end: int | None = None) -> bytes:
        """Return the object's bytes from `start` up to `end`, in one request."""
        if self.listed and (kept := SPOOL.get((self, self.listed))) is not None:
            return kept[start:end]
        url = self.url

        def read(fs: Any) -> bytes:
            try:
                return bytes(fs.cat_file(url, start=start, end=end))
            except OSError as error:  # S3 refuses any range of an empty object
                if error.errno == errno.EINVAL and fs.size(url) <= start:
                    return b""
                raise

        try:
            return request(url, read)
        except PermissionError:
            self._blame_credentials()
            raise

    def keep(self, max_bytes: int) -> None:
        """Fetch a listed object now, so that reading it later needs no request."""
        listed = self.listed
        if listed and listed.size <= max_bytes and (self, listed) not in SPOOL:
            data = self.fetch(0, listed.size + 1)
            if len(data) == listed.size:  # else it has changed since
                SPOOL.put([((self, listed), data)])

    def download(self, file: Path) -> None:
        request(url := self.url, lambda fs: fs.get_file(url, os.fspath(file)))

    def upload(self, file: Path) -> None:
        try:
            request(url := self.url, lambda fs: fs.put_file(os.fspath(file), url))
        except FileNotFoundError:
            raise InvalidOption(
                f"Cannot write {self}: create its bucket or folder first."
            ) from None

    def reader(self) -> io.BufferedReader:
        """Open the object. Only the ranges that are read are fetched."""
        if (status := self.status()) is None or status.is_folder:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return io.BufferedReader(_Ranges(self, status.size))


class _Ranges(io.RawIOBase):
    def __init__(self, path: BucketPath, size: int) -> None:
        self._path, self._size, self._at = path, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = (0, self._at, self._size)[whence] + offset
        return self._at

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._take(self._size)

    def _take(self, count: int) -> bytes:
        end = min(self._at + count, self._size)
        data = self._path.fetch(self._at, end) if end > self._at else b""
        self._at += len(data)
        return data


def is_url(given: str | os.PathLike[str]) -> bool:
    """Whether it starts with a protocol. `Path` has then turned the two slashes into one."""
    first, slash, _ = os.fspath(given).replace(os.sep, "/").partition("/")
    return bool(slash and first.endswith(":") and _SCHEME.match(first))


def as_path(given: str | os.PathLike[str]) -> Path:
    """Return a `BucketPath` for a URL, and a plain path for anything else.

    Raises:
        InvalidOption: The URL is chained, or may hold a secret. The message does not repeat it.
    """
    if isinstance(given, BucketPath) or not is_url(given):
        return given if isinstance(given, Path) else Path(given)
    scheme, *parts = Path(given).parts
    text = "/".join([scheme, *parts])
    if not _SCHEME.fullmatch(scheme) or _CHAIN.search(text):
        raise InvalidOption("Chained URLs, with `::`, are not read; give the bucket's own URL.")
    if scheme.lower() in ("file:", "local:"):
        return Path(("" if os.name == "nt" else "/") + "/".join(parts))
    if not parts:
        raise InvalidOption(f"{scheme}// names no bucket; write {scheme}//BUCKET/FOLDER.")
    if not re.fullmatch(r"[^:?#]+(:[0-9]{1,5})?", parts[0]) or _QUERY.search(text):
        raise InvalidOption(
            "A URL must not hold a password or a query, since reports and job records repeat it; "
            "give credentials in the environment."
        )
    return BucketPath(scheme.lower(), *parts)


def without_secrets(text: str) -> str:
    """Return a row's URL without its password, and without the query of a presigned URL."""
    return _SECRET.sub("", text) if is_url(text) else text


def local_path(name: str, given: Path) -> Path:
    """Return the path of the option `name`, which is written to, or raise if it is a URL."""
    if is_url(given):
        raise InvalidOption(f"{option(name)} must be a path on disk, and not a URL.")
    return given


def joined(folder: Path, name: str) -> Path | None:
    """Return the path that a row of a table in `folder` names, or None if it leads elsewhere.

    A table on disk names only files on disk, and one in a bucket only objects of that bucket.
    """
    if not isinstance(folder, BucketPath):
        return None if is_url(name) else Path(os.path.normpath(folder / name))
    path = (BucketPath(name) if is_url(name) else folder / name).resolve()
    return path if path.is_plain and path.parts[:2] == folder.parts[:2] else None

"""Checksum lists, and text files however they were saved."""

import hashlib
import re
from pathlib import Path

CHECKSUMS = "sha256sums.txt"


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_checksums(folder: Path) -> None:
    """List the folder's files as `sha256sum` would."""
    lines = [f"{sha256_of(path)}  {path.name}\n" for path in sorted(folder.iterdir())]
    (folder / CHECKSUMS).write_bytes("".join(lines).encode())


def read_checksums(path: Path) -> dict[str, str]:
    """The digest of each relative path in a `sha256sum` list."""
    digests = {}
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        if match := re.fullmatch(r"([0-9a-fA-F]{64})\s+\*?(?:\./)?(.+)", line.strip()):
            digests[match[2]] = match[1].lower()
        elif line.strip() and not line.startswith("#"):
            raise ValueError(f"line {number} of {path.name} is not a checksum")
    return digests


def read_text(path: Path) -> str:
    data = path.read_bytes()
    is_utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))  # as Windows PowerShell saves text
    return data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")

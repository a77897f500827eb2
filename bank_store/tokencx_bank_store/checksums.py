"""Checksum lists."""

import hashlib
import json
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
    # PowerShell writes UTF-16. Unlike `to_text`, this costs no API process chardet's 35 MB.
    data, digests = path.read_bytes(), {}
    text = data.decode(json.detect_encoding(data), errors="replace")
    for number, line in enumerate(text.splitlines(), start=1):
        if match := re.fullmatch(r"([0-9a-fA-F]{64})\s+\*?(?:\./)?(.+)", line.strip()):
            digests[match[2]] = match[1].lower()
        elif line.strip() and not line.startswith("#"):
            raise ValueError(f"line {number} of {path.name} is not a checksum")
    return digests

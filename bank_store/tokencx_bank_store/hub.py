"""Fetch the banks that Token-CX's authors published."""

import hashlib
import json
import os
import shutil
from pathlib import Path
from typing import Any

from tokencx_bank_store.bank import FILES, Bank, refusing
from tokencx_bank_store.bases import BASES
from tokencx_bank_store.checksums import sha256_of
from tokencx_bank_store.config import CONFIG
from tokencx_bank_store.draft import name_lock
from tokencx_bank_store.importing import copy_bank
from tokencx_bank_store.store import BankStore
from tokencx_bank_store.tables import EXEMPLARS
from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import DownloadFailed, InvalidBank
from tokencx_core.selection import PUBLISHED_BANK
from tokencx_core.writes import writing

DATASET = "trinhvu21/token-cx-artifacts"
REVISION = "0a0a878aabd35664cf0885055cccffe8d35413d0"
PUBLISHED = PUBLISHED_BANK


def pull(store: BankStore, spec: ModelSpec, *, progress: bool = False) -> Bank:
    """Fetch the model's published bank unless it is here, and activate it if none is active."""
    if PUBLISHED not in store.names(spec.name):
        if spec.published_id is None:
            raise DownloadFailed(
                f"{spec.name} has no published bank; make one with `tokencx banks build`."
            )
        target = store.target(spec, PUBLISHED)
        with writing(target.parent), name_lock(target, "pull"):
            if not target.exists():  # another process may have fetched it while we waited
                _fetch(store, spec, target.parent / ".download", progress)
    if store.active(spec.name) is None:
        store.activate(spec, PUBLISHED)
    return store.open(spec, PUBLISHED)


def _fetch(store: BankStore, spec: ModelSpec, scratch: Path, progress: bool) -> None:
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        folder = _download_bank(spec, scratch, progress)
        origin = {"dataset": DATASET, "revision": REVISION}
        # The revision is pinned and the hub's hashes fit, so the files' own claims add nothing.
        with refusing(PUBLISHED, spec.name):
            config = folder / CONFIG
            fields = dict(json.loads(config.read_bytes())) if config.exists() else {}
        fields.pop("format_version", None)  # which would mark the config as one of ours
        copy_bank(store, spec, Bank(spec, PUBLISHED, folder, known_config=fields), origin)
    except InvalidBank as error:
        raise DownloadFailed(error.detail) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _download_bank(spec: ModelSpec, scratch: Path, progress: bool) -> Path:
    try:
        folder = f"banks/{spec.name}"
        for file in FILES:
            path = f"{folder}/{file}"
            if (etag := _download(path, scratch, progress)) is None:
                if file in (BASES, EXEMPLARS):
                    raise ValueError(f"the hub has no {path}")
            elif file != CONFIG and etag != _tag_of(scratch / path, like=etag):
                raise ValueError(f"{file} does not match its checksum")
    except Exception as error:  # the hub's client raises its own, its HTTP library's and the OS's
        if type(error) in (OSError, PermissionError) and getattr(error, "errno", None):
            raise  # the disk's fault, not the network's
        cause = " ".join(str(error.__cause__ or error).split())[:200].rstrip(".")
        raise DownloadFailed(
            f"Cannot fetch the published bank of {spec.name} from {DATASET}: {cause}. "
            "Try again, or take a copy with `tokencx banks import`."
        ) from error
    return scratch / folder


def _tag_of(file: Path, like: str) -> str:
    """The hub tags a large file with its SHA-256, and a small one with git's hash of it."""
    if len(like) == 64:
        return sha256_of(file)
    data = file.read_bytes()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def _download(path: str, scratch: Path, progress: bool) -> str | None:
    """Returns the file's ETag, or None where the dataset has no such file."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
    from huggingface_hub.errors import RemoteEntryNotFoundError
    from huggingface_hub.utils.tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]

    # The client reads HF_ENDPOINT only once, when it is imported.
    endpoint = os.environ.get("HF_ENDPOINT", "").rstrip("/") or None
    place: dict[str, Any] = {"repo_type": "dataset", "revision": REVISION, "endpoint": endpoint}
    try:
        # With no network this fails at once, where the download would retry for half a minute.
        etag = get_hf_file_metadata(hf_hub_url(DATASET, path, **place)).etag
    except RemoteEntryNotFoundError:
        return None
    bar = None if progress else Silent
    hf_hub_download(DATASET, path, local_dir=scratch, tqdm_class=bar, **place)
    return etag or ""

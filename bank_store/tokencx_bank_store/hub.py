"""Fetch the banks that Token-CX's authors published."""

import os
import re
import shutil
from pathlib import Path
from typing import Any

from tokencx_bank_store.bank import FILES, Bank
from tokencx_bank_store.bases import BASES
from tokencx_bank_store.config import CONFIG
from tokencx_bank_store.disk import read_checksums, sha256_of
from tokencx_bank_store.draft import name_lock
from tokencx_bank_store.importing import DATASET_CHECKSUMS, copy_bank
from tokencx_bank_store.store import BankStore
from tokencx_bank_store.tables import EXEMPLARS
from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import DownloadFailed, InvalidBank
from tokencx_core.writes import writing

DATASET = "trinhvu21/token-cx-artifacts"
REVISION = "0a0a878aabd35664cf0885055cccffe8d35413d0"
PUBLISHED = "published"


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
        copy_bank(store, spec, Bank(spec, PUBLISHED, folder), origin)
    except InvalidBank as error:
        raise DownloadFailed(error.detail) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _download_bank(spec: ModelSpec, scratch: Path, progress: bool) -> Path:
    try:
        has_listing = _download(DATASET_CHECKSUMS, scratch, progress=False) is not None
        digests = read_checksums(scratch / DATASET_CHECKSUMS) if has_listing else {}
        folder = f"banks/{spec.name}"
        for file in FILES:
            path = f"{folder}/{file}"
            if (etag := _download(path, scratch, progress)) is not None:
                # The hub's tag of a large file is its SHA-256, for one that the list leaves out.
                digest = digests.get(path, etag if re.fullmatch(r"[0-9a-f]{64}", etag) else None)
                if digest is None and file != CONFIG:
                    raise ValueError(f"{file} has no checksum")
                if digest is not None and sha256_of(scratch / path) != digest:
                    raise ValueError(f"{file} does not match its checksum")
            elif file in (BASES, EXEMPLARS) or path in digests:
                raise ValueError(f"the hub has no {path}")
    except Exception as error:  # the hub's client raises its own, its HTTP library's and the OS's
        if type(error) in (OSError, PermissionError) and getattr(error, "errno", None):
            raise  # the disk's fault, not the network's
        cause = " ".join(str(error.__cause__ or error).split())[:200].rstrip(".")
        raise DownloadFailed(
            f"Cannot fetch the published bank of {spec.name} from {DATASET}: {cause}. "
            "Try again, or take a copy with `tokencx banks import`."
        ) from error
    return scratch / folder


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

"""One call to an fsspec file system, with retries, and with errors that hold no credentials."""

import errno
import os
import random
import time
from collections.abc import Callable
from itertools import count
from typing import Any, TypeVar

from tokencx_core.errors import BucketUnreachable, DiskFull, InvalidOption
from tokencx_core.storage.threads import CONCURRENT_READS

T = TypeVar("T")

ATTEMPTS = 5
_FIRST_PAUSE_SECONDS, _GIVE_UP_SECONDS = 0.1, 20
_FINAL = {
    FileNotFoundError: errno.ENOENT,
    NotADirectoryError: errno.ENOTDIR,
    IsADirectoryError: errno.EISDIR,
    PermissionError: errno.EACCES,
}
_S3 = ("s3", "s3a")


def request(url: str, call: Callable[[Any], T]) -> T:
    """Return `call(file_system)` for the file system that holds `url`.

    No library's message is passed on, since one may quote a signed URL or an access key.

    Raises:
        OSError: The object does not exist, or access to it is denied.
        BucketUnreachable: Every attempt failed for another reason.
    """
    give_up = time.monotonic() + _GIVE_UP_SECONDS
    for attempt in count(1):
        try:
            return call(_file_system(url))
        except InvalidOption:
            raise
        except Exception as error:
            if getattr(error, "errno", None) == errno.ENOSPC:
                raise DiskFull(f"Cannot copy {url}: the disk is full.") from None
            for kind, number in _FINAL.items():
                if isinstance(error, kind):
                    raise kind(number, os.strerror(number), url) from None
            cause = type(error.__cause__ if type(error) is OSError and error.__cause__ else error)
        if cause.__name__ == "ParamValidationError":
            raise InvalidOption(f"{url} is not a valid URL; check the bucket's name.")
        if "Credential" in cause.__name__:
            raise BucketUnreachable(
                f"Cannot open {url}: no credentials were found for its bucket ({cause.__name__})."
            )
        if attempt == ATTEMPTS or time.monotonic() > give_up:
            break
        time.sleep(_FIRST_PAUSE_SECONDS * 2 ** (attempt - 1) * random.uniform(0.5, 1))
    raise BucketUnreachable(
        f"The bucket of {url} is unreachable ({cause.__name__}); check the network, the "
        "endpoint and the credentials."
    )


def _file_system(url: str) -> Any:
    """fsspec reuses the instance, and with it the connections. Listings are never reused."""
    import fsspec  # it would slow the start of every command

    protocol, _, rest = url.partition("://")
    options = {}
    if protocol not in {*fsspec.available_protocols(), *fsspec.registry}:
        raise InvalidOption(f"There is no protocol {protocol}://; use s3://, gs:// or a folder.")
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        cure = "install tokencx with its extra `s3`, as in `pip install '.[s3]'`"
        raise InvalidOption(
            f"{protocol}:// needs another package: {cure if protocol in _S3 else error}."
        ) from None
    if protocol in _S3:
        # botocore and s3fs would each retry every one of our attempts five times.
        client = {"max_pool_connections": CONCURRENT_READS, "retries": {"total_max_attempts": 1}}
        client |= fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options = {"config_kwargs": client, "use_listings_cache": False}
    # Only the bucket's name is parsed, since fsspec takes `::` in a key for a chain of URLs.
    found, _ = fsspec.url_to_fs(f"{protocol}://{rest.partition('/')[0]}", **options)
    if protocol in _S3:
        found.retries = 1
    else:
        found.invalidate_cache()
    return found

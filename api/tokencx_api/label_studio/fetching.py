"""Gets a task's photo. The token goes to the configured Label Studio, and nowhere else."""

import asyncio
import base64
import binascii
import re
from contextlib import aclosing
from urllib.parse import quote, unquote, unquote_to_bytes

import httpx

from tokencx_api.label_studio.settings import PREFIX, LabelStudioSettings
from tokencx_api.uploads import image_too_large
from tokencx_core.errors import DownloadFailed, Forbidden, InvalidSetting, MissingImage

_RESOLVER = re.compile(r"/(tasks|projects)/[0-9]+/(presign|resolve)/")
_FILES = re.compile(r"/data/.+|/storage-data/uploaded/")
_CLOUD = re.compile(r"(s3|gs|azure-blob)://")
_EMBEDDED = re.compile(r"\s*data:", re.IGNORECASE)
_MAX_REDIRECTS = 5


class Fetcher:
    def __init__(self, settings: LabelStudioSettings, http: httpx.AsyncClient, limit: int) -> None:
        self._settings, self._http, self._limit = settings, http, limit
        self._base = str(settings.url or "").rstrip("/")
        self._access: str | None = None
        self._exchanging = asyncio.Lock()

    async def fetch(self, reference: str, task_id: int) -> bytes:
        if _EMBEDDED.match(reference):
            return await asyncio.to_thread(self._embedded, reference)
        try:
            path = self._own_path(reference.strip(), task_id)
            if path is None:
                return await self._from_elsewhere(httpx.URL(reference.strip()), vouched=False)
            return await self._from_label_studio(path)
        except (httpx.InvalidURL, UnicodeError):
            raise MissingImage("The task's image is not a valid URL.") from None
        except httpx.HTTPError as error:  # its text may hold a signed URL
            raise DownloadFailed(
                f"The photo's host did not answer ({type(error).__name__}); check {PREFIX}URL, "
                "and that this service can reach it and the storage."
            ) from None

    def _embedded(self, url: str) -> bytes:
        kind, _, text = url.partition(",")
        try:
            data = unquote_to_bytes(text)
            if kind.lower().rstrip().endswith(";base64"):
                data = base64.urlsafe_b64decode(data + b"==")  # either alphabet, padded or not
        except (binascii.Error, UnicodeError):
            raise MissingImage("The task's data: URL is damaged; encode the photo again.") from None
        if len(data) > self._limit:
            raise image_too_large(self._limit)
        return data

    def _own_path(self, reference: str, task_id: int) -> str | None:
        """The path and query below Label Studio's URL, or None for another host."""
        if _CLOUD.match(reference):
            encoded = base64.urlsafe_b64encode(reference.encode()).decode()
            return f"/tasks/{task_id}/presign/?fileuri={encoded}"
        if reference.startswith("upload/"):  # where Label Studio keeps its uploads in a bucket
            return f"/storage-data/uploaded/?filepath={quote(reference)}"
        for url in filter(None, (self._settings.url, self._settings.public_url)):
            for start in (str(url).rstrip("/"), (url.path or "").rstrip("/")):
                if start and reference.startswith(f"{start}/"):
                    return reference.removeprefix(start)
        return reference if re.match("/[^/]", reference) else None

    async def _from_label_studio(self, reference: str) -> bytes:
        path = unquote(reference.partition("?")[0])
        if ".." in re.split(r"[/\\]", path) or not (_FILES.match(path) or _RESOLVER.match(path)):
            raise Forbidden("The task's image is not an upload, a local file or in a storage.")
        url = httpx.URL(self._base + reference)
        status, found = await self._get(url, await self._authorization())
        if status == httpx.codes.UNAUTHORIZED and self._access:  # it lasts five minutes
            self._access = None
            status, found = await self._get(url, await self._authorization())
        if isinstance(found, bytes):
            return found
        if found is not None and (found.netloc != url.netloc or _RESOLVER.match(path)):
            # A resolver redirects only to a storage that the project's owner has connected.
            return await self._from_elsewhere(found, vouched=bool(_RESOLVER.match(path)))
        if status == httpx.codes.UNAUTHORIZED or found is not None:  # sent to its login page
            raise _refused_token()
        raise DownloadFailed(
            f"Label Studio answered {status} for {path[:200]!r}; check that the file exists and "
            "that the project has a storage which holds it."
        )

    async def _from_elsewhere(self, url: httpx.URL, *, vouched: bool) -> bytes:
        storage = url.netloc if vouched else None
        for _ in range(_MAX_REDIRECTS + 1):
            if url.scheme not in ("http", "https") or not url.host:
                raise MissingImage("The task's image is not an upload, an http URL or a cloud URI.")
            host = url.netloc.decode()[:200]
            if url.netloc != storage and not self._settings.allows(url):
                raise Forbidden(f"The photo is on {host}; to fetch it, add that to {PREFIX}HOSTS.")
            status, found = await self._get(url, {})
            if isinstance(found, bytes):
                return found
            if found is None:
                raise DownloadFailed(f"{host} answered {status}; check the task's URL.")
            url = found
        raise DownloadFailed(f"The photo's URL redirects more than {_MAX_REDIRECTS} times.")

    async def _get(
        self, url: httpx.URL, headers: dict[str, str]
    ) -> tuple[int, bytes | httpx.URL | None]:
        """The status, and the body or where a redirect leads."""
        # A request that the client did not build carries none of its cookies.
        request = httpx.Request("GET", url, headers={"User-Agent": "tokencx", **headers})
        async with aclosing(await self._http.send(request, stream=True)) as response:
            if response.has_redirect_location:
                return response.status_code, url.join(response.headers["location"])
            if not response.is_success:
                return response.status_code, None
            body = bytearray()
            async for chunk in response.aiter_bytes():
                body += chunk
                if len(body) > self._limit:
                    raise image_too_large(self._limit)
            return response.status_code, bytes(body)

    async def _authorization(self) -> dict[str, str]:
        if not self._base or self._settings.token is None:
            raise InvalidSetting(
                f"The photo is in Label Studio; set {PREFIX}URL and {PREFIX}TOKEN to fetch it."
            )
        token = self._settings.token.get_secret_value()
        if token.count(".") != 2:  # a personal token is a JWT
            return {"Authorization": f"Token {token}"}
        async with self._exchanging:
            if self._access is None:
                url = f"{self._base}/api/token/refresh/"
                response = await self._http.post(url, json={"refresh": token})
                try:
                    self._access = str(response.json()["access"])
                except (ValueError, KeyError, TypeError):
                    raise _refused_token() from None
            return {"Authorization": f"Bearer {self._access}"}


def _refused_token() -> InvalidSetting:
    return InvalidSetting(
        f"Label Studio refused {PREFIX}TOKEN; make a personal access token under Account & "
        f"Settings (legacy tokens are off by default), and check {PREFIX}URL."
    )

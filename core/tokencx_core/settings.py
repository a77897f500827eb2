"""Settings: `TOKENCX_*` variables, which flags override."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from tokencx_core.errors import InvalidOption, InvalidSetting
from tokencx_core.storage.buckets import as_path, is_url

DEFAULT_MODELS = ("vit_b16_orig", "vit_b16", "deit_b16_distilled")  # see `preferred_models`
MIB = 2**20
ADMIN_PREFIX = "admin:"  # marks a key that may also build, activate and name
PATH_PREFIX = r"(/[A-Za-z0-9_~@+-][A-Za-z0-9._~@+-]*)*"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="TOKENCX_", env_ignore_empty=True, frozen=True)

    home: Path = Path("~/.tokencx")
    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    models: Annotated[tuple[str, ...], NoDecode, Field(min_length=1)] = DEFAULT_MODELS
    max_added_models: int = Field(default=4, ge=0)  # served beside those; see `added_models`
    image_roots: Annotated[tuple[Path, ...], NoDecode] = ()

    redis_url: SecretStr | None = None
    api_keys: Annotated[tuple[SecretStr, ...], NoDecode] = ()
    published_on: str | None = None  # the address outside a container, where it is not `host`
    allowed_hosts: Annotated[tuple[str, ...], NoDecode] = ()
    trust_proxy: bool = False  # with no keys: the proxy in front authenticates every caller
    share_crops: bool = False  # plain keys may see a bank's stored pictures
    cors_origins: Annotated[tuple[str, ...], NoDecode] = ()
    path_prefix: str = ""
    log_format: Literal["text", "json"] | None = None
    heartbeat_file: Path | None = None

    device: str = "auto"
    precision: Literal["auto", "exact", "fast"] = "auto"
    threads: PositiveInt | None = None
    decoders: PositiveInt | None = None
    max_batch: PositiveInt | None = None
    max_queue: PositiveInt = 256
    sam_model: str = "facebook/sam2.1-hiera-tiny"  # or a folder

    max_image_bytes: PositiveInt = 64 * MIB
    max_pixels: PositiveInt = 220_000_000
    decode_memory_bytes: PositiveInt = 1024 * MIB
    upload_memory_bytes: PositiveInt = 512 * MIB
    request_timeout: PositiveFloat = 120.0
    batch_timeout: PositiveFloat = 600.0
    worker_lease: float = Field(default=5.0, ge=1, le=3600)

    max_jobs: PositiveInt = 64
    max_job_images: PositiveInt = 100_000
    max_job_bytes: PositiveInt = 4096 * MIB
    max_result_bytes: PositiveInt = 10240 * MIB
    job_window: PositiveInt | None = None
    job_retention: float = Field(default=7 * 24 * 3600.0, gt=0, le=1e10)

    @field_validator("models", mode="before")
    @classmethod
    def _split_names(cls, value: Any) -> Any:
        return _split(value) if isinstance(value, str) else value

    @field_validator("image_roots", mode="before")
    @classmethod
    def _split_paths(cls, value: Any) -> Any:
        if isinstance(value, str):  # the colons before a URL's folder separate nothing
            one = rf"\s*[a-zA-Z][\w+:-]+://[^/,]*[^,{os.pathsep}]*|[^,{os.pathsep}]+"
            value = _split(",".join(re.findall(one, value)))
        try:
            return tuple(as_path(path).expanduser().resolve() for path in value)
        except InvalidOption as error:
            raise ValueError(error.detail.rstrip(".")) from None

    @field_validator("image_roots")
    @classmethod
    def _keep_urls(cls, value: tuple[Path, ...]) -> tuple[Path, ...]:
        return tuple(map(as_path, value))  # pydantic has made them plain paths

    @field_validator("api_keys", mode="before")
    @classmethod
    def _split_keys(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        keys = _split(value)
        # A slip here must stop the server, not leave it open or make "admin:" itself a key.
        if not keys or not all(re.fullmatch(rf"({ADMIN_PREFIX})?[!#-&(-9;-~]+", k) for k in keys):
            raise ValueError(
                f"give keys such as KEY1,{ADMIN_PREFIX}KEY2, in ASCII with no space, quote or colon"
            )
        return keys

    @field_validator("allowed_hosts", mode="before")
    @classmethod
    def _split_hosts(cls, value: Any) -> Any:
        given = _split(value) if isinstance(value, str) else value
        hosts = [urlsplit(host if "//" in host else f"//{host}").hostname for host in given]
        if not all(host and re.fullmatch(r"\*|[a-z0-9._:-]+", host) for host in hosts):
            raise ValueError("give whole names, such as xai.example.org,host.docker.internal")
        return hosts

    @field_validator("cors_origins", mode="before")
    @classmethod
    def _split_origins(cls, value: Any, info: ValidationInfo) -> Any:
        given = _split(value) if isinstance(value, str) else value
        # As a browser writes them: with no path, and without the scheme's usual port.
        shape = r"\*$|http://[\w.-]+(?=:80(/|$))|https://[\w.-]+(?=:443(/|$))"
        shape += r"|[a-z-]+://[\w.:\[\]-]+(?=/|$)"
        found = [re.match(shape, origin.lower()) for origin in given]
        if not all(found):
            raise ValueError("give origins such as https://label.example.org,http://localhost:8080")
        if "*" in given and not info.data.get("api_keys"):
            raise ValueError("with *, every site could use this server, so set TOKENCX_API_KEYS")
        return [origin[0] for origin in found if origin]

    @field_validator("path_prefix")
    @classmethod
    def _plain_path(cls, value: str) -> str:
        if not re.fullmatch(PATH_PREFIX, path := f"/{value.strip('/')}".rstrip("/")):
            raise ValueError("give a plain path, such as /xai")
        return path

    @field_validator("home")
    @classmethod
    def _absolute(cls, value: Path) -> Path:
        if is_url(value):
            raise ValueError("the home must be a folder on a disk")
        return value.expanduser().resolve()


def _split(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(part.strip() for part in text.split(",") if part.strip()))


def load_settings(**flags: Any) -> Settings:
    """Read the environment. Each flag that is not None overrides its variable."""
    try:
        return Settings(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        name = f"TOKENCX_{str(first['loc'][0]).upper()}"
        raise InvalidSetting(f"{name} is not valid: {first['msg']}.") from None

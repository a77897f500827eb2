"""Where Label Studio is, and which other hosts its tasks may point to."""

from typing import Annotated, Any

import httpx
from pydantic import HttpUrl, PositiveFloat, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from tokencx_core.errors import InvalidSetting

PREFIX = "TOKENCX_LABEL_STUDIO_"


class LabelStudioSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True, frozen=True)

    url: HttpUrl | None = None
    public_url: HttpUrl | None = None  # the same Label Studio, as browsers reach it
    token: SecretStr | None = None
    hosts: Annotated[frozenset[str], NoDecode] = frozenset()
    timeout: PositiveFloat = 90.0  # Label Studio drops all predictions after 100 s

    @field_validator("token")
    @classmethod
    def _one_word(cls, token: SecretStr | None) -> SecretStr | None:
        words = token.get_secret_value().split() if token else []
        if not all(word.isascii() and word.isprintable() for word in words):
            raise ValueError("copy the token again; it holds a character that no token has")
        return SecretStr(words[-1]) if words else None  # it may be pasted as "Token abc"

    @field_validator("hosts", mode="before")
    @classmethod
    def _split_hosts(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        try:
            urls = [
                httpx.URL(host if "://" in host else f"//{host}")
                for host in value.replace(",", " ").split()
            ]
        except httpx.InvalidURL as error:
            raise ValueError(str(error)) from None
        if any(url.path != "/" or not url.host or "*" in url.host for url in urls):
            raise ValueError("list whole hosts, as name or name:port, with no path or wildcard")
        return {f"{url.host}:{url.port}" if url.port else url.host for url in urls}

    def allows(self, url: httpx.URL) -> bool:
        """A host that is listed without a port stands for its scheme's usual port."""
        port = url.port or (443 if url.scheme == "https" else 80)
        return f"{url.host}:{port}" in self.hosts or (url.port is None and url.host in self.hosts)


def load_settings() -> LabelStudioSettings:
    try:
        return LabelStudioSettings()
    except ValidationError as error:
        first = error.errors()[0]
        name = f"{PREFIX}{str(first['loc'][0]).upper()}"
        raise InvalidSetting(f"{name} is not valid: {first['msg']}.") from None

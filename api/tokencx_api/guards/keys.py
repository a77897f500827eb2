"""API keys, as Bearer or Basic. With none set, every caller may do everything."""

import base64
import hashlib
import hmac
from collections.abc import Sequence
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPBearer
from pydantic import SecretStr

from tokencx_core.errors import Forbidden, Unauthorized
from tokencx_core.settings import ADMIN_PREFIX


class Keys:
    def __init__(self, listed: Sequence[SecretStr]) -> None:
        self._keys = [
            (_digest(key.removeprefix(ADMIN_PREFIX)), key.startswith(ADMIN_PREFIX))
            for key in (secret.get_secret_value() for secret in listed)
        ]

    def is_admin(self, authorization: str) -> bool:
        """Whether the header's key may also change banks. An unknown key is an error."""
        if not self._keys:
            return True
        # Digests have one length, and every key is compared, so the time tells nothing.
        given = _digest(_key_in(authorization).removeprefix(ADMIN_PREFIX))
        matches = [admin for digest, admin in self._keys if hmac.compare_digest(digest, given)]
        if not matches:
            cause = "The API key is not known" if authorization else "This server needs an API key"
            raise Unauthorized(
                f"{cause}; send one as 'Authorization: Bearer KEY', or as a Basic password."
            )
        return any(matches)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _key_in(authorization: str) -> str:
    scheme, _, value = authorization.strip().partition(" ")
    if scheme.lower() == "bearer":
        return value.strip()
    if scheme.lower() != "basic":
        return ""
    try:
        user, _, password = base64.b64decode(value).decode().partition(":")
    except ValueError:
        return ""
    return password or user


class _Caller(HTTPBearer):
    """A security scheme, so that the OpenAPI file names it and /docs offers a field for the key."""

    async def __call__(self, request: Request) -> bool:  # type: ignore[override]
        return bool(request.state.is_admin)  # the gate has checked the key


NEEDS_KEY = Depends(
    _Caller(scheme_name="key", description="Needed only where TOKENCX_API_KEYS is set.")
)
IsAdmin = Annotated[bool, NEEDS_KEY]


async def check_admin(is_admin: IsAdmin) -> None:
    if not is_admin:
        raise Forbidden(
            "This key may only explain and read; to build, activate or name, use one that "
            f"TOKENCX_API_KEYS lists as {ADMIN_PREFIX}KEY."
        )


NEEDS_ADMIN = Depends(check_admin)  # among a route's `dependencies`, where the gate finds it

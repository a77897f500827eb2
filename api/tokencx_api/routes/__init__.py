"""The routes, by subject, and what they are handed."""

from typing import Annotated, cast

from fastapi import Depends, Request

from tokencx_api.explainer import Explainer
from tokencx_bank_store import BankStore


async def _explainer(request: Request) -> Explainer:
    return cast(Explainer, request.app.state.explainer)


async def _store(request: Request) -> BankStore:
    return cast(BankStore, request.app.state.store)


TheExplainer = Annotated[Explainer, Depends(_explainer)]
TheStore = Annotated[BankStore, Depends(_store)]

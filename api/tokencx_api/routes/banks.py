"""Banks, their classes and their concepts. Handlers that read the disk run in threads."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Path, Query
from pydantic import BaseModel, ConfigDict, Field, field_validator

from tokencx_api.guards.keys import NEEDS_ADMIN
from tokencx_api.routes import TheService
from tokencx_api.service import named_by_option
from tokencx_bank_store import Bank, BankStore, ConceptNames
from tokencx_bank_store.names import MAX_NAME_LENGTH, clean_name
from tokencx_bank_store.search import search_concepts
from tokencx_core.answers import exemplars_url
from tokencx_core.catalog import ModelSpec, find_model, model_names
from tokencx_core.classes import EVERY_CLASS, ClassInfo, ClassList
from tokencx_core.errors import NotFound, TokencxError, UnknownBank
from tokencx_core.schemas.answer import BankUsed
from tokencx_core.schemas.answer import Naming as ConceptNaming
from tokencx_core.schemas.listings import (
    BankInfo,
    BankList,
    ClassConcept,
    ClassDetail,
    ClassEntry,
    ClassPage,
    ConceptMatches,
)

router = APIRouter(prefix="/banks", tags=["banks"])

ClassName = Annotated[
    str,
    Path(
        description="A class index, synset or label; -1 in a bank for all photos. "
        "Give a class whose label holds a slash by its index."
    ),
]


class BankQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")

    bank: str | None = Field(
        None, description="The bank to use. The default is the model's active one."
    )


class ClassQuery(BankQuery):
    q: str = Field("", max_length=200, description="An index, or part of a synset or label.")
    has_basis: bool | None = Field(
        None, description="List only the classes that the bank has (true) or lacks (false)."
    )
    offset: int = Field(0, ge=0)
    limit: int = Field(50, ge=1, le=1000)


class Naming(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str | None = Field(
        max_length=MAX_NAME_LENGTH, description="Null or an empty string removes the name."
    )
    replaces: str | None = Field(
        None,
        description="The name that you last saw, or null if it had none. If somebody has changed "
        "it since, the answer is 409 `name_changed` and their name stays. Leave the field out to "
        "overwrite any name.",
    )

    @field_validator("name", "replaces")
    @classmethod
    def _one_line(cls, name: str | None) -> str | None:
        return clean_name(name or "") or None


class RenamedConcept(ClassConcept):
    previous_name: str | None = Field(description="The name that it had before this request.")


class SearchQuery(BankQuery):
    q: str = Field(max_length=200, description="Words of a name, or a word such as `watermark`.")
    limit: int = Field(20, ge=1, le=1000)


class Activation(BaseModel):
    model_config = ConfigDict(extra="forbid")

    bank: str


@router.get("")
def list_banks(service: TheService) -> BankList:
    """Every model's banks, which are active, and where they came from."""
    home, store, banks = service.settings.home, service.store, list[BankInfo]()
    for model in filter(store.names, model_names(home)):
        try:
            banks += list(_bank_infos(store, find_model(home, model)))
        except TokencxError as error:
            unusable = partial(BankInfo, model=model, active=False, error=_cause(error, store))
            banks += [unusable(name=name) for name in store.names(model)]
    return BankList(banks=banks)


@router.get("/{model}")
def list_model_banks(model: str, service: TheService) -> BankList:
    """One model's banks."""
    return BankList(
        banks=list(_bank_infos(service.store, find_model(service.settings.home, model)))
    )


@router.put("/{model}/active", dependencies=[NEEDS_ADMIN])
def activate_bank(model: str, body: Activation, service: TheService) -> BankList:
    """Verify a bank, and make it the model's default. This needs an admin key."""
    spec = find_model(service.settings.home, model)
    with named_by_option():
        service.store.activate(spec, body.bank)
    return BankList(banks=list(_bank_infos(service.store, spec)))


@router.get("/{model}/classes")
def list_classes(
    model: str, query: Annotated[ClassQuery, Query()], service: TheService
) -> ClassPage:
    """The model's classes, and which have a basis. A bank for all photos has the one class -1."""
    spec = find_model(service.settings.home, model)
    bank = _open(service.store, spec, query.bank)
    held = set(bank.class_ids if bank else ())
    classes = ClassList([EVERY_CLASS]) if bank and bank.for_all else spec.classes
    matches = [
        info for info in classes.search(query.q) if query.has_basis in (None, info.class_id in held)
    ]
    page = matches[query.offset : query.offset + query.limit]
    return ClassPage(
        bank=_bank_used(bank),
        total=len(matches),
        offset=query.offset,
        limit=query.limit,
        classes=[ClassEntry(**asdict(info), has_basis=info.class_id in held) for info in page],
    )


@router.get("/{model}/classes/{id}")
def get_class(
    model: str,
    id: ClassName,
    query: Annotated[BankQuery, Query()],
    service: TheService,
) -> ClassDetail:
    """A class's concepts, and how well its basis fitted its photos."""
    spec = find_model(service.settings.home, model)
    info = _resolve(spec, id)
    bank = _open(service.store, spec, query.bank)
    concepts, diagnostics = [], None
    if bank and info.class_id in bank.class_ids:
        concepts = _concepts(service.names, bank, info.class_id)
        diagnostics = bank.diagnostics(info.class_id)
    return ClassDetail(
        **asdict(info),
        has_basis=bool(concepts),
        bank=_bank_used(bank),
        concepts=concepts,
        diagnostics=diagnostics,
    )


@router.put("/{model}/classes/{id}/concepts/{k}", dependencies=[NEEDS_ADMIN])
def name_concept(
    model: str,
    id: ClassName,
    k: int,
    body: Naming,
    query: Annotated[BankQuery, Query()],
    service: TheService,
) -> RenamedConcept:
    """Name a concept of this bank, with an admin key. Answers and exports then carry the name."""
    spec = find_model(service.settings.home, model)
    bank, class_id = bank_with_class(service.store, spec, query.bank, id)
    if not 0 <= k < bank.rank:
        raise NotFound(f"There is no such concept; this bank has 0 to {bank.rank - 1}.")
    expected = {k: body.replaces} if "replaces" in body.model_fields_set else None
    before = service.names.update(model, bank, class_id, {k: body.name}, expected)
    concept = _concepts(service.names, bank, class_id)[k]
    return RenamedConcept(**dict(concept), previous_name=before.get(k))


@router.get("/{model}/concepts")
def find_concepts(
    model: str, query: Annotated[SearchQuery, Query()], service: TheService
) -> ConceptMatches:
    """Search all of a bank's concepts: by users' names, by suggestions, and by their exemplars.

    The server loads no text model. It compares the exemplars with the built-in words, and with any
    text that `tokencx banks search` has embedded in the same home.
    """
    home = service.settings.home
    spec = find_model(home, model)
    with named_by_option():
        bank = service.store.open(spec, query.bank)
    return search_concepts(home, spec, bank, query.q, query.limit)


def _concepts(names: ConceptNames, bank: Bank, class_id: int) -> list[ClassConcept]:
    called = names.with_suggestions(bank.model, bank, class_id)
    return [
        ClassConcept(
            id=k,
            **called.get(k, ConceptNaming())._asdict(),
            exemplars_url=exemplars_url(bank.model, bank.name, class_id, k),
            importance=importance,
        )
        for k, importance in enumerate(bank.importance(class_id) or [None] * bank.rank)
    ]


def _resolve(spec: ModelSpec, name: str) -> ClassInfo:
    """Only the number means all photos, since any word may be one of the model's labels."""
    return EVERY_CLASS if name.strip() == str(EVERY_CLASS.class_id) else spec.classes.resolve(name)


def _open(store: BankStore, spec: ModelSpec, name: str | None) -> Bank | None:
    """The named bank, else the active one, else None."""
    name = name or store.active(spec.name)
    with named_by_option():
        return store.open(spec, name) if name else None


def bank_with_class(
    store: BankStore, spec: ModelSpec, name: str | None, class_name: str
) -> tuple[Bank, int]:
    info = _resolve(spec, class_name)
    bank = _open(store, spec, name)
    if bank is None:
        raise UnknownBank(f"{spec.name} has no active bank; pull, import or build one.")
    if bank.for_all and info != EVERY_CLASS:
        raise NotFound(f"The bank {bank.name!r} is for all photos; ask for the class -1.")
    if info.class_id not in bank.class_ids:
        raise NotFound(
            f"The bank {bank.name!r} has no basis for {info.label!r}, and so no concepts "
            "and no exemplars; build a bank that holds the class."
        )
    return bank, info.class_id


def _bank_infos(store: BankStore, spec: ModelSpec) -> Iterator[BankInfo]:
    active = store.active(spec.name)
    for name in store.names(spec.name):
        describe = partial(BankInfo, model=spec.name, name=name, active=name == active)
        try:
            bank = store.open(spec, name)
        except TokencxError as error:
            yield describe(error=_cause(error, store))
        else:
            yield describe(
                sha256=bank.sha256,
                rank=bank.rank,
                block=bank.block,
                classes=len(bank.class_ids),
                kind=bank.kind,
                for_all=bank.for_all,
                recipe=bank.recipe,
                fingerprint=bank.fingerprint,
                provenance=bank.config.provenance,
            )


def _cause(error: TokencxError, store: BankStore) -> str:
    """Any key may list the banks, so the server's own folder is left out."""
    return error.detail.replace(str(store.home), "$TOKENCX_HOME")


def _bank_used(bank: Bank | None) -> BankUsed | None:
    return BankUsed.model_validate(bank, from_attributes=True) if bank else None

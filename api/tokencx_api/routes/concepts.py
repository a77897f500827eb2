"""Lists the concepts that users have tested and saved."""

from fastapi import APIRouter

from tokencx_api.routes import TheService
from tokencx_bank_store.saved import SavedConcepts
from tokencx_core.catalog import find_model
from tokencx_core.schemas.listings import ConceptList, ListedConcept

router = APIRouter(tags=["concepts"])


@router.get("/concepts/{model}")
def list_concepts(model: str, service: TheService) -> ConceptList:
    """The model's saved concepts, which /explain maps on request: `concepts=NAME`."""
    home = service.settings.home
    name = find_model(home, model).name
    saved = SavedConcepts(home).of(name)
    return ConceptList(
        model=name,
        concepts=[ListedConcept.model_validate(info, from_attributes=True) for info in saved],
    )

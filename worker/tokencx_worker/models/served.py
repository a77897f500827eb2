"""The models that a worker serves: loading them, and saying why one is not ready."""

import logging
import threading
from dataclasses import dataclass

from tokencx_bank_store import Bank, BankStore, pull
from tokencx_core.catalog import ModelSpec, find_model
from tokencx_core.errors import DownloadFailed, InvalidBank, NotReady, TokencxError
from tokencx_core.settings import FALLBACK_MODEL, Settings
from tokencx_core.tasks import ModelStatus
from tokencx_worker.engine.methods.backbone import Backbone
from tokencx_worker.engine.networks import fingerprint
from tokencx_worker.engine.plain import Engine
from tokencx_worker.engine.recipes import RECIPES
from tokencx_worker.engine.solvers.nnls import MAX_RANK
from tokencx_worker.engine.tuned.checked import choose_engine
from tokencx_worker.models.loading import choose_device, load_network

log = logging.getLogger(__name__)

# A larger batch runs as several passes. On CUDA their copies overlap compute; on a CPU a larger
# pass takes more memory and is no faster.
_LARGEST_PASS = {"cuda": 128, "cpu": 4}


@dataclass(frozen=True)
class ServedModel:
    spec: ModelSpec
    fingerprint: str
    backbone: Backbone
    engine: Engine | None  # None where Token-CX does not fit: no ViT, or no head


class ServedModels:
    """`load` runs in one thread while others read, so a model serves as soon as it is ready."""

    def __init__(self, settings: Settings, store: BankStore) -> None:
        self._settings = settings
        self._store = store
        self.device = choose_device(settings)
        self.batch = settings.max_batch or (256 if self.device.type == "cuda" else 8)
        # Recording a CUDA graph fails if another thread uses the device meanwhile.
        self.device_lock = threading.Lock()
        self._specs = [find_model(settings.home, name) for name in settings.models]
        self._ready: dict[str, ServedModel] = {}
        self._status = {name: ModelStatus(name, "loading") for name in settings.models}

    def status(self) -> list[ModelStatus]:
        return list(self._status.values())

    def get(self, name: str) -> ServedModel:
        if name in self._ready:
            return self._ready[name]
        if name not in self._status:
            raise NotReady(f"The model {name!r} is not served; add it to TOKENCX_MODELS.")
        reason = self._status[name].reason or "It is still loading; try again shortly."
        raise NotReady(f"The model {name!r} is not ready. {reason}")

    def load(self) -> None:
        """Load each model in turn. A failure is recorded, never raised."""
        may_fall_back = "models" not in self._settings.model_fields_set
        for spec in self._specs:
            error = self._try_load(spec)
            may_fall_back &= isinstance(error, DownloadFailed)
            if may_fall_back and spec is self._specs[-1]:
                # Announced first, so that no reader sees a worker whose models have all failed.
                self._report(ModelStatus(FALLBACK_MODEL, "loading"))
            self._record(spec, error, quietly=may_fall_back)
        if may_fall_back:
            names = " nor ".join(self._settings.models)
            log.warning("Neither %s could be fetched; serving %s instead.", names, FALLBACK_MODEL)
            spec = find_model(self._settings.home, FALLBACK_MODEL)
            self._record(spec, self._try_load(spec), quietly=False)

    def _record(self, spec: ModelSpec, error: TokencxError | None, *, quietly: bool) -> None:
        if error is None:
            self._report(
                ModelStatus(spec.name, "ready", device=str(self.device), digest=spec.digest)
            )
            return
        self._report(ModelStatus(spec.name, "failed", reason=error.detail))
        log.log(logging.DEBUG if quietly else logging.ERROR, "%s", error.detail)

    def _report(self, status: ModelStatus) -> None:
        self._status = self._status | {status.name: status}

    def _try_load(self, spec: ModelSpec) -> TokencxError | None:
        try:
            network = load_network(self._settings.home, spec)
            weights = fingerprint(network)
            engine = None
            with self.device_lock:
                network = network.to(self.device)
                backbone = Backbone(network, spec.mean, spec.std, plain_vit=spec.plain_vit)
                if backbone.vit and spec.has_head:
                    engine = choose_engine(
                        backbone.vit,
                        batch=min(self.batch, _LARGEST_PASS[self.device.type]),
                        block=spec.block,
                        precision=self._settings.precision,
                    )
            self._fetch_published_bank(spec)
        except TokencxError as error:
            return error
        except Exception as error:
            log.exception("Loading %s failed.", spec.name)
            return TokencxError(f"Loading {spec.name} failed: {error!r}.")
        self._ready[spec.name] = ServedModel(spec, weights, backbone, engine)
        return None

    def _fetch_published_bank(self, spec: ModelSpec) -> None:
        if spec.published_id is None or self._store.active(spec.name) is not None:
            return
        try:
            pull(self._store, spec)
        except TokencxError as error:
            log.warning(
                "%s Until it has a bank, %s fits concepts per image.", error.detail, spec.name
            )


def check_bank(bank: Bank, weights: str, depth: int) -> None:
    """Raise unless the engine can read the bank on a ViT of this fingerprint and depth."""
    bank.check_weights(weights)
    if bank.kind == "token_cx" and bank.recipe not in RECIPES:
        cause = f"uses the recipe {bank.recipe!r}, which this version of tokencx lacks"
    elif not 1 <= bank.block < depth:
        cause = f"reads block {bank.block}, and this model offers 1 to {depth - 1}"
    elif bank.rank > MAX_RANK:
        cause = f"has rank {bank.rank}, and the limit is {MAX_RANK}"
    else:
        return
    raise InvalidBank(f"The bank {bank.name!r} {cause}; use another bank.")

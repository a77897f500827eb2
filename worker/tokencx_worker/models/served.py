"""The models that a worker serves: loading them, and saying why one is not ready."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from tokencx_bank_store import BankStore, pull
from tokencx_core.added_models import AddedModels
from tokencx_core.catalog import ModelSpec, find_model
from tokencx_core.errors import DownloadFailed, NotReady, TokencxError
from tokencx_core.settings import DEFAULT_MODELS, Settings
from tokencx_core.tasks import ModelStatus
from tokencx_worker.engine.cuda import device_fault
from tokencx_worker.engine.memory import pass_size
from tokencx_worker.engine.tuned.checked import choose_engine
from tokencx_worker.models.device import choose_device
from tokencx_worker.models.device_lock import DeviceLock
from tokencx_worker.models.loaded import LoadedModel, load_model

log = logging.getLogger(__name__)

_LOOK_SECONDS = 1.0  # between two looks for models that were added to the home


class ServedModels:
    """`load` runs in one thread while others read, so a model serves as soon as it is ready."""

    def __init__(self, settings: Settings, store: BankStore) -> None:
        self._settings = settings
        self._store = store
        self.device = choose_device(settings)
        # Two passes, so that on CUDA the copies of one overlap the compute of the other.
        self.batch = settings.max_batch or 2 * pass_size(self.device)
        # Recording a CUDA graph fails if another thread uses the device meanwhile.
        self.device_lock = DeviceLock()
        names = store.preferred_models(settings)
        self._specs = [find_model(settings.home, name) for name in names]
        self._ready: dict[str, LoadedModel] = {}
        self._status = {name: ModelStatus(name, "loading") for name in names}
        self._added = AddedModels(settings, names)
        self._added_versions: dict[str, int] = {}
        self._warm = True
        self.lost: str | None = None  # why the device is of no more use
        self.held_back: Callable[[], str | None] = lambda: None  # why none may serve for now

    def status(self) -> list[ModelStatus]:
        if self.lost:
            return [ModelStatus(name, "failed", reason=self.lost) for name in self._status]
        if reason := self.held_back():
            return [ModelStatus(name, "loading", reason=reason) for name in self._status]
        return list(self._status.values())

    def check_device(self) -> None:
        """Call it after any failure that was not foreseen. It sets `lost` if nothing runs now."""
        if self.device.type == "cuda" and not self.lost:
            with self.device_lock:
                fault = device_fault(self.device)
            if fault:
                self.lost = f"The GPU is lost to this process ({fault}); restart it."
                log.error("%s", self.lost)

    def get(self, name: str) -> LoadedModel:
        if self.lost:
            raise NotReady(self.lost)
        if model := self._ready.get(name):
            return model
        if (status := self._status.get(name)) is None:
            raise NotReady(f"The model {name!r} is not served; add it to TOKENCX_MODELS.")
        reason = status.reason or "It is still loading; try again shortly."
        raise NotReady(f"The model {name!r} is not ready. {reason}")

    def load(self, *, warm: bool = True) -> None:
        """Load each model in turn, with its published bank. A failure is recorded, never raised.

        With `warm`, a model explains a blank photo, so that the first request is as fast as others.
        """
        self._warm = warm
        by_default = "models" not in self._settings.model_fields_set
        if by_default and (first := self._specs[0].name) != DEFAULT_MODELS[0]:
            log.info("This home keeps %s as its first model; TOKENCX_MODELS sets another.", first)
        for spec in self._specs:
            if (error := self._load_and_report(spec)) is None:
                continue
            if by_default and self._ready and isinstance(error, DownloadFailed):
                log.info("%s is left out, since its weights could not be fetched.", spec.name)
            else:
                log.error("%s", error.detail)

    def load_and_follow(self, stopping: threading.Event) -> None:
        """Load the listed models, and then serve those added to the home, until `stopping`."""
        self.load()
        while not self.lost and not stopping.is_set():
            with suppress(OSError):  # the home is away, and what is loaded goes on serving
                self.follow_home()
            stopping.wait(_LOOK_SECONDS)

    def follow_home(self) -> None:
        """Load the models that were added, and unload the added ones that have gone or changed.

        A listed model is never replaced while it runs, since its callers rely on its answers.
        """
        earlier, current = self._added_versions, self._added.current()
        self._added_versions = current
        for name in earlier:
            if current.get(name) != earlier[name]:
                self._status = {key: own for key, own in self._status.items() if key != name}
                self._ready.pop(name, None)
                log.info("%s was unloaded: it has changed or gone, or newer models came.", name)
        new = [name for name in current if current[name] != earlier.get(name)]
        for name in new:
            self._report(ModelStatus(name, "loading"))
        for name in new:
            try:
                error = self._load_and_report(find_model(self._settings.home, name))
            except TokencxError as unreadable:
                self._report(ModelStatus(name, "failed", reason=(error := unreadable).detail))
            if error:
                log.error("%s", error.detail)
            else:
                log.info("%s was added to the home, and is served now.", name)

    def _load_and_report(self, spec: ModelSpec) -> TokencxError | None:
        if error := self._try_load(spec):
            self._report(ModelStatus(spec.name, "failed", reason=error.detail))
        else:
            device = str(self.device)
            self._report(ModelStatus(spec.name, "ready", device=device, digest=spec.digest))
        return error

    def _report(self, status: ModelStatus) -> None:
        self._status = self._status | {status.name: status}

    def _try_load(self, spec: ModelSpec) -> TokencxError | None:
        try:
            loaded = load_model(self._settings, spec, device_lock=self.device_lock)
            model = self._with_engine(loaded)
            self._fetch_published_bank(spec)
        except TokencxError as error:
            return error
        except Exception as error:
            log.exception("Loading %s failed.", spec.name)
            self.check_device()
            return TokencxError(f"Loading {spec.name} failed: {error!r}.")
        self._ready[spec.name] = model
        return None

    def _with_engine(self, model: LoadedModel) -> LoadedModel:
        spec, engine, precision = model.spec, None, self._settings.precision
        if spec.has_concepts and spec.has_head:
            with self.device_lock:
                engine = choose_engine(
                    model.fast_network or model.network,
                    batch=model.batch,
                    block=spec.block,
                    precision=precision,
                    warm=self._warm,
                )
        return replace(model, tuned_engine=engine)

    def _fetch_published_bank(self, spec: ModelSpec) -> None:
        if spec.published_id is None or self._store.active(spec.name) is not None:
            return
        try:
            pull(self._store, spec)
        except TokencxError as error:
            log.warning(
                "%s Until it has a bank, %s fits concepts per image.", error.detail, spec.name
            )

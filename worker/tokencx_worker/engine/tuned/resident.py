"""Solver tables that stay on the device, where a kernel finds them by class without the host."""

from collections import OrderedDict
from collections.abc import Iterable

import torch
from torch import Tensor

from tokencx_worker.engine.concepts.bases import BasisSource, load_tables, recipe_of, size_in_bytes
from tokencx_worker.engine.solvers.nnls import Tables

_CLASSES_A_COPY = 64


class ResidentBank:
    """As many of a bank's classes as fit the budget. Slot 0 is empty, and stands for the rest."""

    def __init__(self, bank: BasisSource, classes: int, budget: int, device: torch.device) -> None:
        self._bank = bank
        self._device = device
        self.recipe = recipe_of(bank)
        sample = load_tables(bank, bank.class_ids[:1])
        self._capacity = max(0, min(len(bank.class_ids), budget // size_in_bytes(sample) - 1))
        self.tables = Tables(
            *(part.new_zeros(self._capacity + 1, *part.shape[1:], device=device) for part in sample)
        )
        self.slot_of_class = torch.zeros(classes, dtype=torch.int64, device=device)
        self._slots: OrderedDict[int, int] = OrderedDict()
        self.admit(bank.class_ids)

    def admit(self, class_ids: Iterable[int]) -> None:
        """Bring in these classes, in place of the least recently used. Call it between batches."""
        wanted = [c for c in dict.fromkeys(class_ids) if self._serves(c)]
        wanted = wanted[: self._capacity]
        for class_id in wanted:
            if class_id in self._slots:
                self._slots.move_to_end(class_id)
        new = [class_id for class_id in wanted if class_id not in self._slots]
        for first in range(0, len(new), _CLASSES_A_COPY):
            part = new[first : first + _CLASSES_A_COPY]
            loaded = [table.to(self._device) for table in load_tables(self._bank, part)]
            slots = self._on_device([self._claim_slot(class_id) for class_id in part])
            for table, values in zip(self.tables, loaded, strict=True):
                table[slots] = values
            self.slot_of_class[self._on_device(part)] = slots

    def _serves(self, class_id: int) -> bool:
        in_model = 0 <= class_id < len(self.slot_of_class)
        return in_model and self._bank.basis(class_id) is not None

    def _claim_slot(self, class_id: int) -> int:
        slot = len(self._slots) + 1
        if slot > self._capacity:
            evicted, slot = self._slots.popitem(last=False)
            self.slot_of_class[evicted] = 0
        self._slots[class_id] = slot
        return slot

    def _on_device(self, values: list[int]) -> Tensor:
        return torch.tensor(values, device=self._device)


class ResidentBanks:
    """One bank takes at most half of the budget, so that two can be compared without reloading."""

    def __init__(self, classes: int, budget: int, device: torch.device) -> None:
        self._classes, self._budget, self._device = classes, budget, device
        self._banks: OrderedDict[str, ResidentBank] = OrderedDict()

    @property
    def used(self) -> int:
        return sum(size_in_bytes(bank.tables) for bank in self._banks.values())

    def get(self, bank: BasisSource) -> ResidentBank:
        if bank.sha256 not in self._banks:
            share = self._budget // 2
            while self._banks and self.used > self._budget - share:
                self._banks.popitem(last=False)
            self._banks[bank.sha256] = ResidentBank(bank, self._classes, share, self._device)
        self._banks.move_to_end(bank.sha256)
        return self._banks[bank.sha256]

import pytest

from tokencx_bank_store import BankStore


@pytest.fixture
def store(tmp_path):
    return BankStore(tmp_path / "home", bundled=tmp_path / "bundled")

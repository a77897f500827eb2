import pyarrow as pa
import pyarrow.parquet as pq
import pytest


@pytest.fixture
def lay_out(tmp_path):
    """Writes empty photos under the given names, and tables with the given content."""

    def lay_out(photos, tables=None, root=tmp_path / "set"):
        for name, content in (dict.fromkeys(photos.split(), "") | (tables or {})).items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, list):
                pq.write_table(pa.Table.from_pylist(content), root / name)
            else:
                (root / name).write_text(content, encoding="utf-8")
        return root

    return lay_out

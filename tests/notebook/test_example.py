"""The example notebook runs as written, on real weights."""

import ast
import io
import json
import tempfile

import pytest
from PIL import Image

from tests.manual import ROOT
from tokencx_core.catalog import BUILT_IN
from tokencx_worker.models.loading import weights_path


def run_cell(source, variables):
    """As Jupyter does: the value of a last expression is what the cell shows."""
    tree = ast.parse(source)
    last = tree.body.pop().value if isinstance(tree.body[-1], ast.Expr) else ast.Constant(None)
    exec(compile(tree, "cell", "exec"), variables)
    return eval(ast.unparse(last), variables)


@pytest.mark.slow
def test_the_example_notebook_runs(tmp_path, monkeypatch, downloading):
    with downloading():
        weights_path(tmp_path, BUILT_IN["resnet18"])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    cells, variables = json.loads((ROOT / "examples/explain.ipynb").read_bytes())["cells"], {}

    alone, with_bank, _, report, saved = (
        run_cell("".join(cell["source"]), variables)
        for cell in cells
        if cell["cell_type"] == "code"
    )

    assert alone.explanations[0].concept_source == "image"
    assert with_bank.explanations[0].concept_source == "bank"
    assert Image.open(io.BytesIO(with_bank._repr_png_())).format == "PNG"
    assert with_bank.explanations[0].label == "French horn"
    assert report.accuracy.photos == 6
    assert report._repr_html_().startswith("<iframe")
    assert (tmp_path / "audit" / "report.html").is_file()
    assert (saved / "model.json").is_file()

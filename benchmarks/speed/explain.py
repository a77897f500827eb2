"""tokencx on the CPU against a plain forward pass and its peers, in one process.

DATA holds `val/<synset>/*.jpg` and `train/<synset>/*.jpg`.
"""

import argparse
import io
import os
import warnings
from functools import cached_property, partial
from pathlib import Path

import httpx
import numpy as np
import torch
from PIL import Image
from sklearn.decomposition import NMF
from torch import Tensor

from benchmarks import peers
from benchmarks.real import SPEC, pixels_of, real_vit, server, starter
from benchmarks.timing import Call, report
from tokencx_bank_store import BankStore
from tokencx_core.datasets import list_photos
from tokencx_core.settings import load_settings
from tokencx_worker.engine.concepts.bases import SeededBank
from tokencx_worker.engine.concepts.evidence import compute_evidence, most_likely
from tokencx_worker.engine.concepts.recipes import RECIPES
from tokencx_worker.engine.plain import Engine
from tokencx_worker.engine.solvers.nmf import factorise
from tokencx_worker.engine.solvers.nnls import prepare, solve
from tokencx_worker.engine.tuned.checked import int8_engine
from tokencx_worker.engine.tuned.int8 import has_bfloat16, weight_levels

RANKS = (4, 8, 25)


class Speed:
    def __init__(self, data: Path, rounds: int) -> None:
        self.data, self.rounds = data, rounds
        # No variable caps ONNX Runtime, so it would be no peer of a capped torch.
        self.with_onnx = "ONEDNN_MAX_CPU_ISA" not in os.environ
        self.vit, self.bank = real_vit(), starter()
        self.engine = Engine(self.vit)
        self.photos = [entry.path for entry in list_photos(data / "val" / "n01440764").entries][:8]
        self.pixels = pixels_of(self.photos)

    def forward(self, batch: int) -> Call:
        images = self.vit.normalise(self.pixels[:batch]).contiguous()
        return partial(torch.inference_mode()(self.vit.network), images)

    def explain(self, batch: int, engine: Engine, targets: tuple[int, ...] = (-1,)) -> Call:
        wanted = torch.tensor([targets] * batch)
        return partial(engine.explain, self.pixels[:batch], wanted, self.bank, SPEC.block)

    def evidence(self, pixels: Tensor) -> Tensor:
        passes = [(part, torch.zeros(len(part), 1, dtype=torch.int64)) for part in pixels.split(4)]
        return torch.cat(
            [compute_evidence(self.vit, *p, SPEC.block).evidence[:, 0] for p in passes]
        )

    @cached_property
    def class_rows(self) -> Tensor:
        """One class's matrix, as a build stacks it."""
        listed = list_photos(self.data / "train" / "n01440764")
        photos = [entry.path for entry in listed.entries[:100]]
        return self.evidence(pixels_of(photos)).flatten(0, 1)

    def run_engine(self) -> None:
        fast = int8_engine(self.vit, self.engine.batch, SPEC.block)
        bank = BankStore(load_settings().home).verify(SPEC, None)
        print(f"Bank {bank.name}; int8 weights to {weight_levels()}; bfloat16: {has_bfloat16()}")
        for batch in (1, 8):
            images = self.vit.normalise(self.pixels[:batch]).contiguous()
            asked = self.pixels[:batch], torch.full((batch, 1), -1), bank, SPEC.block
            contenders = {
                "timm forward pass": self.forward(batch),
                "tokencx": partial(self.engine.explain, *asked),
                "tokencx, precision fast": partial(fast.explain, *asked),
            }
            if has_bfloat16():
                contenders["timm forward pass, bfloat16"] = peers.bfloat16_forward(self.vit, images)
            if self.with_onnx:
                contenders |= peers.onnx_forwards(self.vit, images)
            report(f"Batch {batch}", contenders, max(3, self.rounds * 3 // (batch + 1)))

    def run_recipes(self) -> None:
        classes, channels, wanted = self.vit.classes, self.vit.channels, torch.tensor([[-1]])
        banks = {name: SeededBank(classes, channels, 4, recipe=name) for name in RECIPES}
        explain = partial(self.engine.explain, self.pixels[:1], wanted, block=SPEC.block)
        contenders = {name: partial(explain, bank) for name, bank in banks.items()}
        report("Recipes, batch 1", contenders, self.rounds * 2)

    def run_peers(self) -> None:
        images = self.vit.normalise(self.pixels[:1]).contiguous()
        basis = torch.tensor(self.bank.basis(0))
        contenders = {
            "tokencx": self.explain(1, self.engine),
            "timm forward pass": self.forward(1),
            "Token-CX written plainly": peers.plain_token_cx(self.vit, images, basis, SPEC.block),
            "GradCAM": peers.grad_cam(self.vit, images),
            "DeepFeatureFactorization": peers.deep_feature_factorization(self.vit, images, 4),
        }
        report("Peers, batch 1", contenders, self.rounds)

    def run_targets(self) -> None:
        contenders = {
            "one target": self.explain(1, self.engine),
            "one target with no basis": self.explain(1, self.engine, (1,)),
            "five targets, all in the bank": self.explain(1, self.engine, self.bank.class_ids[:5]),
            "top_k=5, four with no basis": self.explain(1, self.engine, most_likely(5)),
        }
        report("Targets, batch 1", contenders, self.rounds)

    def run_solver(self) -> None:
        evidence = self.evidence(self.pixels)
        for rank in RANKS:
            basis = factorise(self.class_rows[self.class_rows.any(dim=1)], rank).basis
            tables = prepare(basis.expand(len(evidence), -1, -1))
            contenders = {
                "tokencx": partial(solve, evidence, tables),
                "scipy, Cholesky-reduced": peers.scipy_reduced(evidence, basis),
                "Overcomplete": peers.overcomplete_encode(evidence, basis),
            }
            report(f"NNLS at rank {rank}, batch 8", contenders, self.rounds * 3)
            ours, exact, theirs = (call() for call in contenders.values())
            errors = np.abs(ours.mT.flatten(0, 1).numpy() - exact), np.abs(theirs - exact)
            print("  largest difference from scipy: tokencx {:.1e}, Overcomplete {:.1e}".format(
                *(error.max() for error in errors)
            ))  # fmt: skip

    def run_nmf(self) -> None:
        """scikit-learn runs at the published settings, and with its default solver."""
        rows, bases = self.class_rows, {}

        def ours() -> None:
            bases["tokencx"] = factorise(rows[rows.any(dim=1)], 4).basis

        def theirs(**settings: object) -> None:
            model = NMF(4, init="nndsvda", max_iter=200, random_state=0, **settings)
            bases[f"scikit-learn {model.solver}"] = torch.tensor(model.fit(rows).components_.T)

        contenders = {
            "tokencx": ours,
            "scikit-learn mu, 200 epochs": partial(theirs, solver="mu", tol=0),
            "scikit-learn cd, its default": partial(theirs, solver="cd"),
        }
        report("One class's NMF at rank 4", contenders, 3)
        for name, basis in bases.items():
            tables = prepare(basis[None])
            residual = rows - solve(rows[None], tables)[0].T @ tables.columns[0]
            print(
                f"  relative error, {name}: {residual.double().norm() / rows.double().norm():.7f}"
            )

    def run_http(self) -> None:
        photo = io.BytesIO()
        Image.open(self.photos[0]).resize((500, 375)).save(photo, "JPEG", quality=90)
        files = {"image": ("photo.jpg", photo.getvalue())}
        with server() as (url, _), httpx.Client(base_url=url, trust_env=False) as client:
            post = partial(client.post, "/explain", files=files, params={"bank": self.bank.name})
            contenders = {
                "the engine alone": self.explain(1, self.engine),
                "POST /explain": lambda: post().raise_for_status(),
            }
            report("A 500-pixel JPEG", contenders, self.rounds * 2)


def main() -> None:
    parts = [name.removeprefix("run_") for name in vars(Speed) if name.startswith("run_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # the peers warn that they have not converged
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    speed = Speed(options.data, options.rounds)
    for part in options.only:
        getattr(speed, f"run_{part}")()


if __name__ == "__main__":
    main()

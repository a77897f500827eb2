import json
import shutil
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from tests.worker.features.tokens import planted
from tokencx.cli import main
from tokencx_core.catalog import model_folder
from tokencx_core.images import model_input, read_photo
from tokencx_worker.engine.networks import seeded_network
from tokencx_worker.features.tokens.context import RunContext
from tokencx_worker.features.tokens.inputs.encoding import from_vit
from tokencx_worker.features.tokens.inputs.file import TEST, read_tokens
from tokencx_worker.features.tokens.inputs.vq import Vq
from tokencx_worker.features.tokens.pictures import Pictures

ODD = "<i>red & round"


@pytest.fixture
def tokens(home, tiny, tmp_path, monkeypatch, capsys):
    """Runs a command beside `photos/`, with `tiny` and a second model, `judge`."""
    rng = np.random.default_rng(0)
    for channel, name in enumerate((ODD, "n01440764")):
        (tmp_path / "photos" / name).mkdir(parents=True)
        for at in range(8):
            pixels = rng.integers(128, size=(5, 5, 3), dtype=np.uint8)
            pixels[..., channel] += 127
            Image.fromarray(pixels).resize((32, 32)).save(tmp_path / "photos" / name / f"{at}.png")
    (tmp_path / "photos" / ODD / "cut.png").write_bytes(b"\x89PNG\r\n")
    (folder := model_folder(home, "judge")).mkdir()
    (folder / "model.json").write_text(tiny.model_copy(update={"name": "judge"}).model_dump_json())
    judge = seeded_network(tiny.architecture, seed=1, **tiny.architecture_args)
    save_file(judge.state_dict(), folder / "model.safetensors")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKENCX_HOME", str(home))
    monkeypatch.setenv("TOKENCX_DEVICE", "cpu")

    def run(line, *more, fails=False):
        code = main(["tokens", *line.split(), *more])
        printed = capsys.readouterr()
        assert bool(code) == fails, printed.err
        return printed.err

    return run


def small_vq(folder, **config):
    diffusers = pytest.importorskip("diffusers")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = diffusers.VQModel(
            down_block_types=("DownEncoderBlock2D",) * 3,
            up_block_types=("UpDecoderBlock2D",) * 3,
            block_out_channels=(8, 8, 8),
            norm_num_groups=2,
            latent_channels=4,
            num_vq_embeddings=32,
            **config,
        ).eval()
        model.quantize.embedding.weight.data.normal_(std=0.3)
    model.save_pretrained(folder)
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    "making", ["from-vit photos --model tiny --entries 24", "from-vq photos --vq vq --size 32"]
)
def test_every_command_runs_from_photos_to_reports(tokens, tmp_path, making):
    if "--vq" in making:
        small_vq(tmp_path / "vq" / "vqvae")
    assert "cut.png" in tokens(f"{making} --out t")
    tokens("encode photos/n01440764 --like t --out neutral")
    file, again = read_tokens(tmp_path / "t"), read_tokens(tmp_path / "neutral")
    assert file.concepts == (ODD, "n01440764")
    for grid, name in zip(again.tokens, again.photos, strict=True):
        assert torch.equal(grid, file.tokens[file.image(f"n01440764/{name}")])

    tokens("train t --out run --epochs 2")
    judged = "--judge", "judge", "--as", f"{ODD}=strawberry"
    assert "--as" in tokens("check run --judge judge", fails=True)
    tokens("image run 0 n01440764/3.png photos/n01440764/3.png --samples 2")
    tokens("concepts run --samples 2 --keep 3")
    tokens("show run 0 23")
    tokens("search run --concept tench --steps 3", *judged)
    tokens("check run --samples 2 --mask 4", *judged)
    tokens("bias run neutral --samples 2 --null t")
    results = {}
    for kind in ("train", "image", "concepts", "show", "search", "check", "bias"):
        results[kind] = json.loads((tmp_path / "run" / f"{kind}.json").read_text())
        page = (tmp_path / "run" / f"{kind}.html").read_text()
        assert results[kind]["accuracy"]["photos"] == 4
        assert "<i>" not in page
        assert ("data:image/jpeg" in page) == (kind != "train")
    _, known, new = results["image"]["images"]
    assert (new["image"], new["tokens"]) == (None, known["tokens"])
    assert results["check"]["classes"] == {ODD: "strawberry", "tench": "tench"}
    assert results["bias"]["verdict"] == "too few images"

    (tmp_path / "photos").rename(tmp_path / "moved")
    assert "give --photos" in tokens("concepts run --samples 2")
    tokens("show run 0 --photos moved")


@pytest.mark.parametrize("lookup", [False, True])
def test_a_vq_models_grids_and_pictures_are_those_of_diffusers(tokens, tmp_path, lookup):
    model = small_vq(tmp_path / "vq", lookup_from_codebook=lookup)
    tokens("from-vq photos --vq vq --size 32 --per-class 3 --out t")
    file = read_tokens(tmp_path / "t")
    pixels = torch.tensor(np.array(Image.open(tmp_path / "photos" / file.photos[0]))) / 255
    image = (pixels if lookup else 2 * pixels - 1).permute(2, 0, 1)[None]
    with torch.no_grad():
        indices = model.quantize(model.encode(image).latents)[2][2]
        redrawn = model(image).sample[0].permute(1, 2, 0)
    assert (file.tokens[0].flatten() == indices).float().mean() > 0.95
    assert len(indices.unique()) > 3
    decoded = Vq(str(tmp_path / "vq"), torch.device("cpu")).decode(indices.view(8, 8))
    expected = 255 * (redrawn if lookup else redrawn / 2 + 0.5).clamp(0, 1)
    assert np.abs(np.asarray(decoded) - expected.numpy()).max() < 1


def test_a_vits_grid_and_its_cost_are_those_of_timm(tokens, tmp_path, tiny):
    assert "changes the prediction" in tokens("from-vit photos --model tiny --entries 6 --out t")
    file = read_tokens(tmp_path / "t")
    network = seeded_network(tiny.architecture, **tiny.architecture_args)
    paths = [tmp_path / "photos" / file.photos[at] for at in file.images(TEST)]
    photos = (read_photo(path, max_pixels=10**6, max_bytes=10**6) for path in paths)
    images = torch.tensor(np.stack([model_input(p, tiny) for p in photos])).permute(0, 3, 1, 2)
    plain, grids = network(images / 127.5 - 1).argmax(dim=1), []

    def quantise(module, given, found):
        grids.append((found[:, 1:, None] - file.codebook).norm(dim=-1).argmin(dim=-1))
        return torch.cat([found[:, :1], file.codebook[grids[0]]], dim=1)

    network.blocks[tiny.block - 1].register_forward_hook(quantise)
    changed = (network(images / 127.5 - 1).argmax(dim=1) != plain).float().mean()
    assert (file.tokens[file.images(TEST)].flatten(1) == grids[0]).float().mean() > 0.97
    assert file.quantisation["changed"]["value"] == pytest.approx(changed)


def test_encoding_resumes_without_the_photos_that_are_done(tokens, settings, tmp_path, monkeypatch):
    from tokencx_worker.features.tokens.inputs.vit import Vit

    passes, features = [], Vit.features

    def counted(self, pixels):
        passes.append(None)
        if len(passes) in (4, 15):  # before the codebook is fitted, and after
            raise KeyboardInterrupt
        return features(self, pixels)

    monkeypatch.setattr(Vit, "features", counted)
    for ends in (False, False, True):
        with nullcontext() if ends else pytest.raises(KeyboardInterrupt):
            from_vit(RunContext(settings), tmp_path / "photos", tmp_path / "t", "tiny", entries=8)
    assert len(passes) == 16 + 2
    assert not (tmp_path / "t.partial").exists()


def test_a_report_names_skipped_photos_and_replaces_no_file_of_the_users(tokens, tmp_path):
    tokens("from-vit photos --model tiny --entries 8 --out t")
    tokens("train t --out run --epochs 1")
    assert "cut.png was skipped" in (tmp_path / "run" / "train.html").read_text("utf-8")
    (own := tmp_path / "mine" / "show.json").parent.mkdir()
    own.write_text("{}")
    assert main(["tokens", "show", str(tmp_path / "run"), "0", "--out", str(own.parent)]) == 1
    assert own.read_text() == "{}"


def test_a_tokens_patches_are_its_nearest_and_are_pasted_where_it_goes(tokens, settings, tmp_path):
    tokens("from-vit photos --model tiny --entries 8 --out t")
    file = read_tokens(tmp_path / "t")
    pictures, token = Pictures(RunContext(settings), file), (int(file.tokens[0, 1, 2]) + 1) % 8
    (image, row, column), *others = pictures.nearest(token, 3)
    assert file.distances[image, row, column] == file.distances[file.tokens == token].min()
    assert all(file.tokens[place] == token and place[0] != image for place in others)
    grid, expected = file.tokens[0].clone(), np.array(pictures.image(0))
    grid[1, 2] = token
    expected[16:32, 32:48] = np.array(pictures.image(image))[16 * row :, 16 * column :][:16, :16]
    assert np.array_equal(pictures.edited(0, grid), expected)


@pytest.mark.slow
def test_a_mistake_is_one_line_with_its_cause(tokens, tmp_path):
    tokens("from-vit photos --model tiny --entries 8 --per-class 4 --out t")
    tokens("train t --out run --epochs 1")
    planted.write_labelled(tmp_path / "bare", each=5)
    tokens("train bare --out bare-run --epochs 1")
    (tmp_path / "pickled").mkdir()
    (tmp_path / "pickled" / "diffusion_pytorch_model.bin").touch()
    shutil.copytree(tmp_path / "photos" / "n01440764", tmp_path / "loose")
    for line, cause in {
        "from-vit photos --model tiny --out t": "exists already",
        "from-vit loose --model tiny --out u": "two or more subfolders",
        "from-vit photos --model tiny --out u": "lower --entries",
        "from-vit photos --model tiny --block 4 --out u": "use 1 to 3",
        "from-vit photos --model resnet18 --out u": "no plain ViT",
        "from-vq photos --vq pickled --out u": "is a pickle",
        "encode loose --like bare --out u": "cannot encode",
        "train t --out other --concept tench": "two or more concepts",
        "concepts run --noise nan": "--noise",
        "concepts photos": "no trained extractor",
        "concepts run --top 25": "25 positions",
        "concepts run --concept trout": "no concept 'trout'",
        "image run 99": "use 0 to 7",
        "show run 8": "use 0 to 7",
        "show bare-run 0": "needs the images",
        "search run --concept tench --region 3 3 4 1": "leaves the grid",
        "check run --judge tiny --concept tench": "no independent judge",
        "bias bare-run bare": "--group twice",
    }.items():
        last = tokens(line, fails=True).splitlines()[-1]
        assert last.startswith("error: ")
        assert cause in last


def test_without_diffusers_the_message_names_the_extra(tokens, monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    assert ".[diffusers]" in tokens("from-vq photos --vq vq --out t", fails=True)

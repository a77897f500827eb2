"""Heads from the labels' texts, against transformers' own CLIP and SigLIP."""

import io
import string
import sys

import pytest
import sentencepiece
import torch
import transformers as hf
from torch import nn
from torch.nn.functional import normalize

import tokencx
from tests.worker.models.support import add, images, refusal, seeded
from tokencx_worker.engine.concepts.evidence import evidence_of_tokens
from tokencx_worker.engine.concepts.recipes import RECIPES
from tokencx_worker.engine.tuned.checked import seeded_pixels
from tokencx_worker.models import zero_shot
from tokencx_worker.models.checkpoint import Choices
from tokencx_worker.models.loading import assemble
from tokencx_worker.models.modules import convert_module

TOWER = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWER |= {"intermediate_size": 40}
VISION = TOWER | {"image_size": 32, "patch_size": 8}


def clip(folder):
    letters = string.ascii_lowercase + "."
    words = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = hf.CLIPTokenizer({word: at for at, word in enumerate(words)}, [])
    ids = {"vocab_size": len(words), "bos_token_id": len(words) - 2, "eos_token_id": len(words) - 1}
    config = hf.CLIPConfig(text_config=TOWER | ids, vision_config=VISION, projection_dim=12)
    return seeded(hf.CLIPModel, config), tokenizer


def siglip(folder, **options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([string.ascii_lowercase]),
        model_writer=(pieces := io.BytesIO()),
        model_type="char",
        minloglevel=2,
        **options,
    )
    (folder / "letters.model").write_bytes(pieces.getvalue())
    text = TOWER | {"vocab_size": 300, "bos_token_id": None, "eos_token_id": 2}
    model = seeded(hf.SiglipModel, hf.SiglipConfig(text_config=text, vision_config=VISION))
    return model, hf.SiglipTokenizer(str(folder / "letters.model"), model_max_length=64)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    found = {}
    for make in clip, siglip:
        model, tokenizer = make(folder := tmp_path_factory.mktemp(make.__name__))
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        found[make.__name__] = folder, model, tokenizer
    return found


def labels(folder, *lines):
    (path := folder / "labels.txt").write_text("\n".join(lines), "utf-8")
    return "--labels", path


def run_on(model, tokenizer, texts, spec):
    padding = "max_length" if isinstance(model, hf.SiglipModel) else True
    tokens = tokenizer(texts, padding=padding, return_tensors="pt").input_ids
    return model(input_ids=tokens, pixel_values=images(spec))


@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_the_logits_are_those_of_each_labels_text(tmp_path, saved, name):
    folder, *theirs = saved[name]

    spec, ours = add(tmp_path, folder, *labels(tmp_path, "label", "Cat", "golf_ball", "n01440764"))

    texts = [f"a photo of a {word}." for word in ("cat", "golf ball", "tench")]
    expected = run_on(*theirs, texts, spec).logits_per_image
    torch.testing.assert_close(ours.logits(images(spec)), expected, atol=1e-4, rtol=0)
    assert (spec.labels, spec.activation) == (("Cat", "golf_ball", "n01440764"), "softmax")
    assert spec.classes.of_folder("n03445777").label == "golf_ball"


def test_a_label_that_siglip_spells_in_bytes_is_named(tmp_path, capsys):
    for part in siglip(tmp_path, byte_fallback=True):
        part.save_pretrained(tmp_path / "s")

    add(tmp_path, tmp_path / "s", *labels(tmp_path, "cat", "\u72ac"))

    assert "lacks letters of 'a photo of a \u72ac.', so" in capsys.readouterr().err


def test_several_prompts_are_averaged(tmp_path, saved):
    folder, model, tokenizer = saved["clip"]
    flags = "--prompt", "{}", "--prompt", "my {}"

    spec, ours = add(tmp_path, folder, *labels(tmp_path, "cat", "dog"), *flags)

    found = run_on(model, tokenizer, ["cat", "dog", "my cat", "my dog"], spec)
    texts = normalize(found.text_embeds[:2] + found.text_embeds[2:])
    expected = model.logit_scale.exp() * found.image_embeds @ texts.T
    torch.testing.assert_close(ours.logits(images(spec)), expected, atol=1e-4, rtol=0)


def test_one_label_gives_siglips_own_probability(tmp_path, saved, capsys):
    spec, _ = add(tmp_path, saved["siglip"][0], *labels(tmp_path, "cat"))

    assert (spec.activation, spec.class_labels) == ("sigmoid", ("cat", "not cat"))
    assert "There is one label" in capsys.readouterr().err


def test_without_labels_the_image_tower_is_a_backbone(tmp_path, saved, capsys, monkeypatch):
    folder, model, _ = saved["siglip"]
    monkeypatch.setitem(sys.modules, "transformers", None)

    spec, ours = add(tmp_path, folder)

    assert "give --labels" in capsys.readouterr().err
    expected = model.vision_model(images(spec)).pooler_output
    torch.testing.assert_close(ours.logits(images(spec)), expected, atol=1e-4, rtol=0)
    flags = "--from", folder, *labels(tmp_path, "cat")
    assert ".[siglip]" in refusal(capsys, tmp_path, "add", "x", *flags)


def test_a_trained_head_on_clip_keeps_its_place(tmp_path, saved):
    whole = nn.ModuleDict({"clip": saved["clip"][1], "fc": seeded(nn.Linear, 12, 2)})
    torch.save(whole.state_dict(), tmp_path / "w.pt")

    spec, ours = add(tmp_path, tmp_path / "w.pt", "--heads", 2, *labels(tmp_path, "cat", "dog"))

    expected = whole.fc(whole.clip.get_image_features(images(spec)).pooler_output)
    torch.testing.assert_close(ours.logits(images(spec)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "lines", "flags", "cause"),
    [
        ("clip", ["cat"], [], "two or more"),
        ("clip", ["cat", "dog"], ["--activation", "sigmoid"], "use SigLIP"),
        ("siglip", ["cat", "dog"], ["--prompt", "a cat"], "write {}"),
        ("siglip", ["cat", "dog " * 40], [], "shorten"),
        ("siglip", ["cat", "\u72ac"], [], "vocabulary"),
    ],
)
def test_texts_that_would_mean_nothing_are_refused(
    tmp_path, saved, capsys, name, lines, flags, cause
):
    words = "--from", saved[name][0], *labels(tmp_path, *lines), *flags

    assert cause in refusal(capsys, tmp_path, "add", "own", *words)


def test_the_evidence_skips_sinks_and_what_all_texts_share(tmp_path, saved):
    vit = add(tmp_path, saved["siglip"][0], *labels(tmp_path, "cat", "dog", "eel"))[1].vit
    tokens = vit.trunk(vit.normalise(seeded_pixels(1, vit.size)), 1)
    tokens[0, 5] *= 20

    found = evidence_of_tokens(vit, tokens, torch.tensor([[1]]), 1, RECIPES["published"])

    logits = vit.network.forward_head(vit.network.norm(vit.network.blocks[1](tokens)))[0]
    parts = (tokens * torch.autograd.grad(logits[1] - logits.mean(), tokens)[0])[0].detach()
    parts[5] = 0
    expected = parts.relu() * parts.sum(dim=1, keepdim=True).relu()
    torch.testing.assert_close(found.evidence[0, 0], expected / expected.max(), atol=1e-3, rtol=0)


def test_a_model_in_memory_finds_its_tokenizer(saved):
    folder, *theirs = saved["clip"]

    model = convert_module(
        "own", clip := hf.CLIPModel.from_pretrained(folder), Choices(labels="ab")
    )
    answer = tokencx.explain(clip, images(model.spec)[0], labels=["a", "b"], target="b")

    texts = ["a photo of a a.", "a photo of a b."]
    found = assemble(model.spec, model.weights)(images(model.spec))
    expected = run_on(*theirs, texts, model.spec).logits_per_image
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert answer.explanations[0].logit == pytest.approx(float(expected[0, 1]), abs=1e-4)


def test_the_default_prompt_is_the_one_that_help_shows(capsys):
    from tokencx.cli import main

    main(["models", "add", "--help"])

    assert zero_shot.PROMPT in " ".join(capsys.readouterr().out.replace("│", " ").split())

"""``pyro-ib explain``, on tiny models that are made here."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import typer
from typer.testing import CliRunner

from pyro_ib.cli.explain import explain
from pyro_ib.storage.saving import load

transformers = pytest.importorskip("transformers")
Image = pytest.importorskip("PIL.Image")
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "=", "<", ">", "script"]
LABELS = {0: "<i>sad</i>", 1: "=glad, happy"}
SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}

app = typer.Typer()
app.command()(explain)


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader")
    config = transformers.BertConfig(
        vocab_size=len(WORDS), max_position_embeddings=24, id2label=LABELS, initializer_range=1.0, **SIZES
    )
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    transformers.BertTokenizer({word: number for number, word in enumerate(WORDS)}).save_pretrained(folder)
    return folder


@pytest.fixture
def texts(tmp_path):
    path = tmp_path / "texts.txt"
    path.write_text("good film\n\n= <script> bad\n" + "film " * 30)
    return path


def test_texts_get_the_librarys_maps_and_stay_text(reader, texts, tmp_path):
    out = tmp_path / "out"
    options = "--target", "happy", "--beta", 0.001, "--seed", 2, "--layer", "bert.embeddings"
    assert run(reader, texts, "--out", out, *options).exit_code == 0

    bits, summary = pd.read_csv(out / "bits.csv"), pd.read_csv(out / "summary.csv")
    assert bits["token"][:4].tolist() == ["good", "film", "'=", "<"]
    assert summary["class"].tolist() == ["'=glad, happy"] * 3
    assert summary["bits"].tolist() == pytest.approx(bits.groupby("input")["bits"].sum().tolist(), rel=1e-4)
    explainer = load(out, network=transformers.BertForSequenceClassification.from_pretrained(reader))
    assert (explainer.layer, explainer.chosen_beta, explainer.seed) == ("bert.embeddings", 0.001, 2)
    nats = explainer.attribute({"input_ids": torch.tensor([[2, 5, 7, 3]])}, 1)
    assert bits["bits"][:2].tolist() == pytest.approx((nats[0, 1:3] / np.log(2)).tolist(), rel=0.02)

    page = (out / "report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt; bad" in page
    assert "line 4, the model reads only the first 24 tokens" in page
    assert "exists already" in run(reader, texts, "--out", out).output


def test_one_photo_is_enough(tmp_path):
    model, out = tmp_path / "model", tmp_path / "out"
    config = transformers.ViTConfig(image_size=16, patch_size=4, id2label=LABELS, **SIZES)
    transformers.ViTForImageClassification(config).save_pretrained(model)
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
    (model / "preprocessor_config.json").write_text(json.dumps(processor))
    Image.new("LA", (30, 20), 90).save(tmp_path / "grey.png")
    assert run(model, tmp_path / "grey.png", "--out", out).exit_code == 0
    assert np.load(out / "bits.npy").shape == (1, 16, 16)
    page = (out / "report.html").read_text()
    assert "<i>" not in page
    assert "15 of the prior" in page

    (tmp_path / "broken.png").write_text("no photo")
    assert "broken.png cannot be read" in run(model, tmp_path, "--out", tmp_path / "other").output


def test_neither_a_pickle_nor_a_models_own_code_is_run(reader, texts, tmp_path):
    pickled, custom = (shutil.copytree(reader, tmp_path / name) for name in ("pickled", "custom"))
    torch.save(
        transformers.AutoModelForSequenceClassification.from_pretrained(reader).state_dict(),
        pickled / "pytorch_model.bin",
    )
    (pickled / "model.safetensors").unlink()
    (custom / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    classes = {"AutoConfig": "own.Config", "AutoModelForSequenceClassification": "own.Model"}
    (custom / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    for model in (pickled, custom):
        result = run(model, texts, "--out", tmp_path / "out")
        assert result.exit_code == 1
        assert "cannot load" in result.output
    assert not (tmp_path / "ran").exists()
    assert not (tmp_path / "out").exists()


def test_bad_input_gets_one_line(reader, texts, tmp_path):
    headless = shutil.copytree(reader, tmp_path / "headless")
    transformers.BertModel.from_pretrained(reader).save_pretrained(headless)
    (tmp_path / "empty.txt").touch()
    (tmp_path / "photo.png").touch()
    for message, arguments in {
        "no trained classifier": [headless, texts],
        "does not exist": [reader, tmp_path / "lost.txt"],
        "holds no text": [reader, tmp_path / "empty.txt"],
        "all photos, or all texts": [reader, texts, "--reference", tmp_path / "photo.png"],
        "names 0 classes": [reader, texts, "--target", "7"],
        "no part of the network": [reader, texts, "--layer", "lost"],
    }.items():
        result = run(*arguments, "--out", tmp_path / "out")
        assert result.exit_code == 1
        assert message in result.output.splitlines()[-1]

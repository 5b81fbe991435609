import json

import pytest
import torch
from torch import nn
from torch_geometric.data import Data

import pyro_ib as ib
from tests.cases import FIXTURES, assert_same_state, blobs, fit, one_line_error, small_vib, snapshot


def test_format_1_opens_whole():
    pair = ib.load(FIXTURES / "format-1-vib")
    expected = json.loads((FIXTURES / "format-1-vib.json").read_text())
    x = torch.tensor(expected["x"])
    torch.testing.assert_close(pair.encode(x), torch.tensor(expected["encode"]))
    torch.testing.assert_close(
        pair.predict(x, draws=20_000), torch.tensor(expected["predict"]), atol=5e-3, rtol=0
    )
    torch.testing.assert_close(pair.model.prior().log_prob(x[:, :2]), torch.tensor(expected["prior"]))
    assert pair.beta == pytest.approx({"z": 0.05})


@pytest.mark.parametrize("method", ["gib", "gib-paper", "mib", "dgi"])
def test_format_1_opens_whole_for_the_other_methods(method):
    pair = ib.load(FIXTURES / f"format-1-{method}")
    stored = {
        k: torch.tensor(v) for k, v in json.loads((FIXTURES / "format-1-others.json").read_text()).items()
    }
    data = stored["x"] if method == "mib" else Data(stored["x"], stored["edge_index"])
    torch.testing.assert_close(pair.predict(data) if pair.predicts else pair.encode(data), stored[method])


def test_float64_and_beta_survive_and_other_files_stay(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    ib.save(small_vib(), tmp_path)
    pair = small_vib().double()
    fit(pair, blobs(), beta=0.25, epochs=2)
    ib.save(pair, tmp_path)
    loaded = ib.load(tmp_path)
    assert_same_state(loaded, snapshot(pair))
    assert loaded.beta == {"z": 0.25}
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".safetensors", ".txt"]


@pytest.mark.parametrize("failing_write", [0, 1])
def test_a_save_that_dies_leaves_the_old_model(tmp_path, monkeypatch, failing_write):
    old, writes = small_vib(), iter(range(2))
    ib.save(old, tmp_path)

    def fsync(_):
        if next(writes) == failing_write:
            raise OSError("disk full")

    monkeypatch.setattr("os.fsync", fsync)
    with pytest.raises(OSError, match="disk full"):
        ib.save(small_vib(latent=5), tmp_path)
    assert_same_state(ib.load(tmp_path), snapshot(old))


def test_a_users_module_is_asked_for_and_filled(tmp_path):
    def encoder(width=4):
        tied = nn.Linear(width, width)
        return nn.Sequential(nn.Linear(4, width), tied, nn.BatchNorm1d(width), tied)

    pair = small_vib(encoder=encoder())
    fit(pair, blobs(), epochs=2)
    ib.save(pair, tmp_path)
    assert_same_state(ib.load(tmp_path, encoder=encoder()), snapshot(pair))
    with one_line_error(r"load\(folder, encoder=Sequential"):
        ib.load(tmp_path)
    with one_line_error("do not fit"):
        ib.load(tmp_path, encoder=encoder(5))


def edit(old, new):
    return lambda manifest, _: manifest.write_text(manifest.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (edit('"format_version": 2', '"format_version": 3'), "version 3, newer .* upgrade"),
        (edit('"format_version": 2', '"format_version": "one"'), "damaged: its format version"),
        (edit('"latent": 2', '"latent": 3'), "damaged: model.json does not describe its weights"),
        (edit('"VIB"', '"os.system"'), "'os.system' is unknown"),
        (edit('"dtype"', '"kind"'), "damaged: .* missing or wrong entry"),
        (edit('"weights_sha256": "', '"weights_sha256": "../'), "damaged: .* missing or wrong entry"),
        (lambda manifest, _: manifest.write_text("{"), "damaged: .* not valid JSON"),
        (lambda manifest, _: manifest.write_text("[]"), "not a pyro-ib model"),
        (lambda _, weights: weights.unlink(), "damaged: .* is missing"),
        (lambda _, weights: weights.write_bytes(weights.read_bytes()[:-4] + b"oops"), "damaged: .* checksum"),
    ],
)
def test_a_damaged_or_newer_model_is_named(tmp_path, harm, message):
    ib.save(small_vib(), tmp_path)
    harm(*sorted(tmp_path.iterdir()))
    with one_line_error(message):
        ib.load(tmp_path)


def test_a_missing_model_and_a_strangers_file_are_named(tmp_path):
    with one_line_error("holds no saved model", FileNotFoundError):
        ib.load(tmp_path)
    (tmp_path / "model.json").write_text("{}")
    with one_line_error("nothing was saved", FileExistsError):
        ib.save(small_vib(), tmp_path)
    assert (tmp_path / "model.json").read_text() == "{}"

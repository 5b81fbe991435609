"""A checkpoint knows its own run."""

from pathlib import Path

import pytest
from torch.utils.data import DataLoader, TensorDataset

from tests.cases import blobs, fit, one_line_error, shop, small_vib


def test_a_checkpoint_knows_a_loaders_data(tmp_path):
    def loader(seed):
        return DataLoader(TensorDataset(*blobs(seed=seed)), 16, shuffle=True)

    for _ in range(2):
        fit(small_vib(), loader(0), epochs=1, checkpoint=tmp_path)
    with one_line_error("different data in the DataLoader"):
        fit(small_vib(), loader(1), epochs=1, checkpoint=tmp_path)
    with one_line_error("different bfloat16"):
        fit(small_vib(), loader(0), epochs=1, checkpoint=tmp_path, bfloat16=True)


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shop().to_csv("shop.csv", index=False)


def test_a_checkpoint_with_one_changed_bit_is_refused():
    fit(small_vib(), blobs(), epochs=1, checkpoint="kept")
    content = bytearray((path := Path("kept/checkpoint.safetensors")).read_bytes())
    content[-40] ^= 1
    path.write_bytes(content)
    with one_line_error("checkpoint.safetensors is damaged"):
        fit(small_vib(), blobs(), epochs=1, checkpoint="kept")

"""A checkpoint knows its own run."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyro_ib as ib
from tests.cases import assert_same_state, blobs, fit, one_line_error, shop, small_vib, snapshot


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


@pytest.mark.parametrize("other", [nn.Sigmoid(), nn.LeakyReLU(0.3)], ids=["a class", "a setting"])
def test_a_checkpoint_of_another_network_with_the_same_shapes_is_refused(other):
    def pair(activation):
        return small_vib(encoder=nn.Sequential(nn.Linear(4, 8), activation))

    fit(pair(nn.LeakyReLU(0.1)), blobs(), epochs=1, checkpoint="kept")
    with one_line_error("different layers"):
        fit(pair(other), blobs(), epochs=1, checkpoint="kept")


def stop_after_two(row):
    if row["epoch"] == 2:
        raise SystemExit


def test_weights_in_channels_last_order_resume_exactly():
    def build():
        torch.manual_seed(0)
        body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten())
        return ib.VIB((3, 4, 4), 3, latent=2, encoder=body).to(memory_format=torch.channels_last)

    data = torch.rand(12, 3, 4, 4), torch.arange(12) % 3
    fit(whole := build(), data, epochs=4)
    with pytest.raises(SystemExit):
        fit(build(), data, epochs=4, checkpoint="kept", callback=stop_after_two)
    fit(resumed := build(), data, epochs=4, checkpoint="kept")
    assert_same_state(resumed, snapshot(whole))


@pytest.mark.parametrize("options", [{"average": 0.9}, {"validation": 0.3}])
def test_a_checkpoint_opens_as_the_pair_that_its_run_had_reached(options):
    history = fit(pair := small_vib(), blobs(), epochs=4, batch_size=10, checkpoint="kept", **options)
    opened = ib.load("kept")
    assert_same_state(opened, snapshot(pair))
    assert opened.history.equals(history)
    assert opened.beta == pair.beta

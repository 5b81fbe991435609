import numpy as np
import pytest
import torch
from PIL import Image

import pyro_ib as ib
from pyro_ib.methods.discriminator import loss_terms
from tests.cases import fit, one_line_error


def images(count=16):
    return 2 * torch.rand(count, 3, 8, 8) - 1


def test_the_networks_have_the_authors_layers():
    def convolution(inputs, outputs):
        return 9 * inputs * outputs + outputs

    def block(inputs, outputs):
        inner = min(inputs, outputs)
        return (
            convolution(inputs, inner) + convolution(inner, outputs) + (inputs != outputs) * inputs * outputs
        )

    pair = ib.VGAN.paper()
    sizes = [
        sum(each.numel() for each in part.parameters()) for part in (pair.generator, pair.guide, pair.model)
    ]
    up = block(256, 128) + block(128, 64) + block(64, 32) + block(32, 32)
    down = block(32, 32) + block(32, 64) + block(64, 128) + block(128, 256)
    assert sizes == [257 * 4096 + up + convolution(32, 3), convolution(3, 32) + down + 2 * 257 * 256, 4097]


def test_beta_follows_the_authors_rule_for_a_rate_averaged_over_positions():
    pair, x = ib.VGAN.paper((3, 8, 8), width=4).double(), images().double()
    theirs = loss_terms(pair, x, -x).rates["z"].item() / 16
    assert 16 * pair.beta["z"] == pytest.approx(0.1 + 1e-5 * (theirs - 0.1), abs=1e-8)


def test_it_trains_both_players_and_samples_the_same_once_saved(tmp_path):
    pair = ib.VGAN.paper((3, 8, 8), width=4, noise=8)
    fit(pair, 0.1 * images() + 0.6, epochs=60, learning_rate=3e-3)
    samples = pair.sample(20, seed=0)
    assert samples.mean().item() == pytest.approx(0.6, abs=0.25)
    ib.save(pair, tmp_path)
    assert torch.equal(ib.load(tmp_path).sample(20, seed=0), samples)


def test_real_images_are_flipped_at_random_and_jittered():
    x = torch.linspace(-1, 1, 8).expand(200, 3, 8, 8)
    seen = ib.VGAN.paper((3, 8, 8), width=2).against_rival(x, None)[0][:200]
    flipped = seen[:, 0, 0, 0] > 0
    assert 70 < flipped.sum() < 130
    jitter = seen - x * (1 - 2 * flipped.view(-1, 1, 1, 1))
    assert [each.item() for each in jitter.aminmax()] == pytest.approx([0, 1 / 128], abs=1e-4)


def test_images_that_do_not_suit_it_are_named():
    for shape in (4, (3, 4, 4), (1, 28, 28), (3, 8, 16)):
        with one_line_error("power of 2"):
            ib.VGAN.paper(shape)
    with one_line_error(r"scaled to \[-1, 1\]"):
        fit(ib.VGAN.paper((3, 8, 8), width=2), 255 * images().abs(), epochs=1)


def test_the_cifar_command_scores_a_folder_of_images(tmp_path, capsys):
    pytest.importorskip("torchmetrics")
    from benchmarks import vgan_cifar

    pixels = np.random.default_rng(0).integers(0, 128, (70, 8, 8, 3), np.uint8)
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(tmp_path / f"{number:02}.png")
    given = "--cases VGAN-GP --epochs 1 --width 2 --generated 70 --features benchmarks.vgan_cifar:Thumbnails"
    arguments = vgan_cifar.parser().parse_args(
        [*given.split(), f"--data={tmp_path}", f"--results={tmp_path}"]
    )
    vgan_cifar.main(arguments)
    assert "Fréchet distance (not FID)" in capsys.readouterr().out
    # Images brighter by a fifth move each of the 48 features by that much, and keep their covariance.
    real = vgan_cifar.read_images(tmp_path)
    found = vgan_cifar.distance(vgan_cifar.judge(arguments, real), (real + 51) / 127.5 - 1)
    assert found == pytest.approx(48 * 0.2**2, rel=1e-3)

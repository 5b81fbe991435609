"""A pretrained encoder is fine-tuned, and a new one trained at the full rate."""

import pytest
import torch
from torch import nn

import pyro_ib as ib
from tests.cases import assert_same_state, blobs, ceb, fit, small_vib, snapshot

DATA = blobs(40)
WIDTH = 400


def encoder(pretrained, norm=True):
    layers = nn.Sequential(
        nn.Linear(4, WIDTH), nn.LayerNorm(WIDTH) if norm else nn.Tanh(), nn.Linear(WIDTH, WIDTH)
    )
    if pretrained:
        for parameter in layers.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
    return layers


def first_step(pair, layer, **options):
    """Adam's first step is as long as the learning rate."""
    before = layer.weight.detach().clone()
    fit(pair, DATA, epochs=1, average=0, **options)
    return (layer.weight - before).abs().max().item()


@pytest.mark.parametrize("norm", [True, False])
@pytest.mark.parametrize("pretrained", [True, False])
def test_only_a_pretrained_encoder_gets_a_smaller_rate(pretrained, norm):
    body = encoder(pretrained, norm)
    count = sum(parameter.numel() for parameter in body.parameters())
    expected = 0.3 / count**0.5 if pretrained else 2e-3
    assert first_step(small_vib(encoder=body), body[2]) == pytest.approx(expected, rel=0.01)


def test_a_rate_that_is_given_holds_for_a_pretrained_encoder():
    body = encoder(True)
    assert first_step(small_vib(encoder=body), body[2], learning_rate=0.01) == pytest.approx(0.01, rel=0.01)


def test_a_new_layer_on_a_pretrained_one_keeps_the_recipes_rate():
    pair = ceb()
    pair.guide.net = nn.Sequential(encoder(True), nn.Linear(WIDTH, 2))
    assert first_step(pair, pair.guide.net[1]) == pytest.approx(ib.Recipe().learning_rate, rel=0.01)


def test_a_run_resumes_at_the_rate_that_it_began_with(tmp_path):
    def stop(_):
        raise SystemExit

    def build():
        torch.manual_seed(0)
        return small_vib(encoder=encoder(False))

    fit(whole := build(), DATA, epochs=3)
    with pytest.raises(SystemExit):
        fit(pair := build(), DATA, epochs=3, checkpoint=tmp_path, callback=stop)
    fit(pair, DATA, epochs=3, checkpoint=tmp_path)
    assert_same_state(pair, snapshot(whole))

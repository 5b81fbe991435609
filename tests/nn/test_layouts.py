"""A layer's output is laid on the right part of the input, and the usual families get their default layer."""

import pytest
import torch
from torch import nn

from pyro_ib.methods.attribution import AttributionIB
from pyro_ib.nn.layer_choice import default_layer
from pyro_ib.nn.layouts import Positions, layout_of

IMAGE, IDS = torch.zeros(1, 3, 16, 24), torch.ones(1, 5, dtype=torch.long)


@pytest.mark.parametrize(
    ("x", "shape", "unit", "place"),
    [
        (IMAGE, (1, 7, 4, 6), (0, 3, 0, 5), (0, 23)),
        (IMAGE, (1, 4, 6, 7), (0, 3, 0, 5), (15, 0)),
        (IMAGE, (1, 2 + 4 * 6, 7), (0, 2 + 5, 1), (0, 23)),
        (IDS, (1, 5, 7), (0, 3, 1), (3,)),
        (IDS, (5, 1, 7), (3, 0, 1), (3,)),
        (IDS, (1, 7, 5), (0, 1, 3), (3,)),
        (IDS, (1, 6, 7), (0, 3, 1), (2,)),
        (torch.zeros(1, 2, 16), (1, 7, 4), (0, 1, 3), (15,)),
        (torch.zeros(1, 5), (1, 5), (0, 3), (3,)),
    ],
)
def test_a_unit_lands_on_its_place(x, shape, unit, place):
    output = torch.zeros(shape)
    output[unit] = 2
    layout = layout_of(x, output.shape)
    features = layout.features(output)
    assert layout.output(features, output.shape).equal(output)
    (found,) = layout.on_input(features.sum(-1), layout.positions(x, output), x)
    assert found[place] == found.max() > 0
    assert found.sum().item() == pytest.approx(2)


def test_the_blur_is_gaussian_over_the_grid_alone():
    values = torch.zeros(2, 1 + 13 * 15, 3)
    values[1, 0] = values[1, 1 + 6 * 15 + 7, 2] = 1
    blurred = Positions(torch.zeros(1, 1), torch.ones(1, 1), (13, 15)).blurred(values, 1.0)
    across, down = (
        torch.distributions.Normal(n // 2, 1).log_prob(torch.arange(1.0 * n)).exp() for n in (15, 13)
    )
    expected = values.clone()
    expected[1, 1:, 2] = (down[:, None] * across).flatten()
    torch.testing.assert_close(blurred, expected)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["conv1", "layer1", "layer2", "layer3", "layer4"], "layer3"),
        (["conv1", "stage2", "stage3", "stage4", "conv5"], "stage3"),
        (["conv1", "inception3a", "inception4e", "inception5a"], "inception4e"),
        (["Conv2d_1a_3x3", "Mixed_5b", "Mixed_6e", "Mixed_7a"], "Mixed_6e"),
        ([f"features.{n}" for n in range(5)], "features.3"),
        (["stem", *(f"trunk_output.block{n}" for n in range(1, 5))], "trunk_output.block3"),
    ],
)
def test_torchvisions_names(names, expected):
    network = nn.Sequential()
    for name in names:
        parent, _, child = name.rpartition(".")
        if parent and not hasattr(network, parent):
            network.add_module(parent, nn.Sequential())
        network.get_submodule(parent).add_module(child, nn.Conv2d(3, 3, 2, 2))
    assert default_layer(network, torch.zeros(1, 3, 96, 96)) == expected


SMALL = {"hidden_size": 8, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 8}
STAGES = {"hidden_sizes": [8] * 4, "depths": [1] * 4}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options", "block"),
    [
        ("resnet", STAGES, 2),
        ("convnext", STAGES, 2),
        (
            "swin",
            {"embed_dim": 4, "depths": [1] * 4, "num_heads": [1] * 4, "window_size": 2, "image_size": 64},
            1,
        ),
        ("vit", SMALL | {"image_size": 64}, 2),
        ("bert", SMALL | {"vocab_size": 30}, 1),
        ("roberta", SMALL | {"vocab_size": 30}, 1),
        ("distilbert", SMALL | {"vocab_size": 30}, 1),
        ("gpt2", SMALL | {"vocab_size": 30, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}, 1),
    ],
)
def test_hugging_faces_families(family, options, block):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family, **options)
    if "vocab_size" in options:
        network = transformers.AutoModelForSequenceClassification.from_config(config)
        inputs = {"input_ids": torch.randint(3, 30, (3, 6)), "attention_mask": torch.ones(3, 6).long()}
    else:
        network = transformers.AutoModelForImageClassification.from_config(config)
        inputs = {"pixel_values": torch.randn(3, 3, 64, 64)}
    explainer = AttributionIB(network, reference=inputs, steps=2)
    assert explainer.layer.endswith(f".{block}")
    assert explainer.attribute(inputs).shape == ((3, 6) if "vocab_size" in options else (3, 64, 64))
    batch, _ = explainer.prepare(inputs)
    torch.testing.assert_close(batch.output_given(batch.features), batch.output)

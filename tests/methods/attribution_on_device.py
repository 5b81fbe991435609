"""Explains an image, a text and a table on the stand-in device. That needs a process of its own."""

import tempfile

import torch
from torch import nn

import pyro_ib as ib
from pyro_ib.methods.attribution import AttributionIB
from tests import stand_in
from tests.methods.test_attribution import Bag, convolutional, images, texts

for network, layer, inputs in [
    (convolutional(), "middle", images()),
    (Bag(), "embedding", texts()["input_ids"]),
    (nn.Linear(3, 1), None, torch.randn(6, 3)),
]:
    expected = AttributionIB(network, layer, inputs, steps=2).attribute(inputs, 1)
    network.to(stand_in.DEVICE)
    waits = []
    for steps in (4, 2):
        explainer = AttributionIB(network, layer, inputs, steps=steps)
        stand_in.waits.clear()
        found = explainer.explain(inputs, 1)
        waits.append(len(stand_in.waits))
    assert waits[0] == waits[1], f"a step waits for the device: {waits}"
    assert found.nats.device == stand_in.DEVICE
    torch.testing.assert_close(found.nats.cpu(), expected, rtol=1e-2, atol=1e-4)
    ib.to_arviz(explainer, inputs, 2)
    with tempfile.TemporaryDirectory() as folder:
        ib.save(explainer, folder)
        assert ib.load(folder, network=network).attribute(inputs, 1).cpu().equal(found.nats.cpu())

"""A rerun gives what the whole network would, and spares the layers below."""

import pytest
import torch
from torch import nn

from pyro_ib.nn.split import SplitNetwork


class Counted(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


class Collects(Counted):
    def forward(self, x, found):
        found.append(super().forward(x))
        return x


class Tangled(nn.Module):
    """Has a skip connection, a shared module, changes in place, and a list that a module fills."""

    def __init__(self):
        super().__init__()
        self.stem, self.shared, self.collects = Counted(), Counted(), Collects()
        self.clip = nn.ReLU(inplace=True)
        self.blocks = nn.ModuleList([Counted(), nn.Sequential(Counted(), Counted(), Counted()), Counted()])

    def forward(self, x):
        found = []
        skip = state = self.collects(self.shared(self.stem(x.mul_(2))), found)
        self.clip(state)
        for block in self.blocks:
            state = block(state).add_(1)
        return self.shared(state) + skip + found[0]


def test_a_rerun_is_the_whole_network_with_a_hook():
    network, x = Tangled(), torch.randn(4, 3)
    split = SplitNetwork(network, "blocks.1.1")
    recording = split.record(x)
    z = torch.randn(4, 3, requires_grad=True)
    found = [split.rerun(recording, z) for _ in range(2)]
    calls = {name: each.calls for name, each in network.named_modules() if isinstance(each, Counted)}
    assert [name for name, count in calls.items() if count == 1] == [
        "stem",
        "blocks.0",
        "blocks.1.0",
        "blocks.1.1",
    ]

    network.blocks[1][1].register_forward_hook(lambda module, inputs, output: z)
    expected = network(x.clone())
    assert found[0].equal(expected)
    assert found[1].equal(expected)
    assert torch.autograd.grad(found[1].sum(), z)[0].equal(torch.autograd.grad(expected.sum(), z)[0])


@pytest.mark.parametrize(("layer", "times"), [("shared", 2), ("blocks", 0)])
def test_a_layer_must_run_once(layer, times):
    with pytest.raises(ValueError, match=f"ran {times} times"):
        SplitNetwork(Tangled(), layer).record(torch.randn(4, 3))


def test_a_layer_that_returns_a_tuple_keeps_its_other_entries():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(3, 2, batch_first=True)

        def forward(self, inputs):
            states, (last, _) = self.lstm(inputs["signal"])
            return states.sum(1) + last[0], "more"

    split = SplitNetwork(Recurrent(), "lstm")
    recording = split.record({"signal": torch.randn(4, 5, 3)})
    assert split.rerun(recording, torch.zeros(4, 5, 2)).equal(recording.features[:, -1])

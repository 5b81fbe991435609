import pytest
import torch

import pyro_ib as ib
from tests.cases import fit, one_line_error

JOINT = [[9, 1], [8, 2], [1, 9]]


def test_as_a_module_it_takes_row_numbers_or_distributions_over_them():
    pair = ib.DiscreteIB(JOINT, 2)
    fit(pair, None, epochs=20)
    module, one_hot = pair.as_module(), torch.eye(3).requires_grad_()
    torch.testing.assert_close(module(torch.tensor([2, 0])).exp(), pair.predict([2, 0]))
    (slopes,) = torch.autograd.grad(module(one_hot)[0, 1].exp(), one_hot)
    torch.testing.assert_close(slopes[0], pair.predict()[:, 1])
    with one_line_error(r"\[rows\] or \[rows, 3\]"):
        module(torch.eye(2))


@pytest.mark.covers(
    "DiscreteIB.predict:draws",
    "DiscreteIB.predict:seed",
    "DiscreteIB.as_module:draws",
    "DiscreteIB.as_module:seed",
    "DiscreteIB.bounds:draws",
    "DiscreteIB.bounds:seed",
)
@pytest.mark.parametrize("option", ["draws", "seed"])
@pytest.mark.parametrize("call", ["predict", "as_module", "bounds"])
def test_exact_sums_say_that_they_draw_nothing(call, option):
    with pytest.warns(UserWarning, match=f"{option} has no effect"):
        getattr(ib.DiscreteIB(JOINT), call)(**{option: 3})


@pytest.mark.covers(
    "DiscreteIB.bounds:x",
    "DiscreteIB.bounds:y",
    "DiscreteIB.bounds:entropy",
    "DiscreteIB.bounds:groups",
    "DiscreteIB.bounds:ordered",
)
def test_its_bounds_are_of_its_own_table():
    for name in "xy":
        with one_line_error("give it no data"):
            ib.DiscreteIB(JOINT).bounds(**{name: [0, 1]})
    for name, value in {"entropy": 1.0, "groups": [0, 0, 1], "ordered": True}.items():
        with pytest.warns(UserWarning, match=f"{name} has no effect"):
            ib.DiscreteIB(JOINT).bounds(**{name: value})

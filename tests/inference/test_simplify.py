"""A simplified recording computes what its function does."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from pyro_ib.inference.recording import Recording
from pyro_ib.inference.simplify import call_methods
from tests.cases import small_vib

OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a - b.sum(),
    lambda a, b: 1 - a * 1 + 0,
    lambda a, b: a**2 / (b.abs() + 1),
    lambda a, b: a.T.contiguous() @ b,
    lambda a, b: a.clone().add_(b).relu_(),
    lambda a, b: torch.zeros_like(a).index_add_(0, torch.tensor([1, 1, 0]), b),
    lambda a, b: a.where(b > 0, 2.0),
    lambda a, b: (a > 0).float() * (b <= 0.5),
    lambda a, b: torch.cat([a[:1], b[1:]]),
    lambda a, b: torch.stack([a[0], b[1], a[2]], -1),
    lambda a, b: a.sort(0).values + b.max(1, keepdim=True).values,
    lambda a, b: a + torch.randn_like(b) - torch.randn_like(b),
    lambda a, b: a / (b > 0).sum().clamp(min=1),
    lambda a, b: torch.add(a, b, alpha=3).tanh(),
    lambda a, b: (a.double() * b).float(),
    lambda a, b: b[0].expand(3, 3) * 1,
    lambda a, b: (a * 1).add_(b) + a,
    lambda a, b: (a.long() * 1.0).T.T.t().t() ** 1,
    lambda a, b: a.div(b.abs() + 1, rounding_mode="floor") + a.div(1, rounding_mode="floor"),
    lambda a, b: a.view(3, 3).expand(3, 3).sum(0, keepdim=True).expand(3, 3) - b.mean(),
    lambda a, b: torch.addmm(a, a, b, beta=2).clamp(max=0.5).split(3)[0],
]
PAIR = small_vib()


@given(st.lists(st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 99), st.integers(0, 99)), max_size=12))
def test_a_recording_computes_what_its_function_does_on_other_inputs(program):
    weight = torch.rand(3, 3)

    def function(x):
        values = [x, weight, torch.ones(3, 3)]
        for operation, first, second in program:
            values.append(operation(values[first % len(values)], values[second % len(values)]).sin())
        return [values[-1], values[len(values) // 2]]

    graph = Recording(function, [torch.rand(3, 3)], PAIR).graph
    call_methods(graph)
    for seed in range(3):
        x, results = torch.randn(3, 3), []
        weight.normal_()
        for run in (graph, function):
            torch.manual_seed(seed)
            results.append(run(x))
        torch.testing.assert_close(*results, rtol=0, atol=0)


def test_views_of_the_same_shape_and_products_with_one_cost_no_call():
    graph = Recording(lambda x: [(x.expand(3, 3).t().t() * 1).sin()], [torch.rand(3, 3)], PAIR).graph
    assert [node.target for node in graph.graph.nodes if node.op == "call_function"] == [
        torch.ops.aten.sin.default
    ]

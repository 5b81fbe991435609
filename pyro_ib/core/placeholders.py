"""Placeholders for the arguments that training has and a prediction lacks, such as the target.

Many models cannot run without their target: the prior looks it up, or its site is skipped. So a fitted pair
is given zeros in its place, provided that ones would give the same result.
"""

import inspect
from collections.abc import Callable

from pyro_ib.core.draws import Draws
from pyro_ib.core.passes import Pass, Traceable, Variable
from pyro_ib.core.structure import PyroProgram
from pyro_ib.utils.inputs import Inputs, InputSpec, constants, leaves, rows_in

COMPARED_DRAWS = 2


def completed(
    pair: Traceable, inputs: Inputs, spec: InputSpec | None, read: Callable[[Pass], Variable]
) -> Inputs:
    """Return the inputs with placeholders, or as they are if what ``read`` gives would depend on those."""
    left_out = tuple(spec or ())[len(inputs) :]
    required = not (_accepts(pair.model, inputs) and _accepts(pair.guide, inputs))
    if not leaves(left_out):
        if required:
            raise TypeError("the model or the guide needs more arguments; give x as a tuple with them")
        return inputs

    zeros, ones = (pair.checked((*inputs, *constants(left_out, rows_in(inputs), fill))) for fill in (0, 1))
    with_zeros, with_ones = (
        Draws(pair, pair.first_batch(each), COMPARED_DRAWS, shared=True, blind=True).mean(read)
        for each in (zeros, ones)
    )
    if with_zeros.allclose(with_ones, equal_nan=True):
        return zeros
    if required:
        raise ValueError("the result depends on an argument that was left out; give x as a tuple with it")
    return inputs


def _accepts(program: PyroProgram, inputs: Inputs) -> bool:
    """Whether the inputs cover every argument that has no default."""
    parameters = inspect.signature(getattr(program, "forward", program)).parameters.values()
    by_place = [
        each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]
    return all(each.default is not each.empty for each in by_place[len(inputs) :])

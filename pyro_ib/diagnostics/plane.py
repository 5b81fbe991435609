"""A recorder of each layer's place in the information plane as a network trains."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from pyro_ib.core.pair import Pair
from pyro_ib.information.bounds import Bounds
from pyro_ib.information.estimators import CeilingWarning, binned_information
from pyro_ib.utils import checks
from pyro_ib.utils.rng import seeded

BATCH_ROWS = 4096
SNAPSHOTS = 60


class InformationPlane:
    """A recorder of how much each layer of a network keeps of the input and of the labels as it trains.

    Those two amounts, I(X;T) and I(T;Y) for a layer T, are the axes of the *information plane*, which
    ``plots.plot_plane`` draws. Call ``record(epoch)`` in your own loop, or pass the recorder to ``fit`` as
    its ``callback``. Recording runs the network in evaluation mode, and leaves its state and the random
    stream as they were.

    Args:
        module: Any module that takes ``x``, or a pair, which then encodes it.
        layers: The submodules to measure, or their names in ``module.named_modules()``, from the input on. Of
            a layer that returns a distribution, such as a VIB's encoder, one draw for each row is measured.
        data: The training rows as ``(x, y)``, with a class for each row.
        held_out: The same for rows that are not trained on, to be measured as well.
        epochs: The length of the run. Given it, only epoch 0 and some others, evenly spaced in log time, are
            recorded. By default every call records.
        snapshots: With ``epochs``, about how many epochs to record.
        estimator: A function of activations and labels that returns a rate and a relevance, such as
            ``binned_information`` or ``kernel_information``.

    Example:
        >>> import torch
        >>> import pyro_ib as ib
        >>> x, y = ib.twelve_bit_task()
        >>> network = torch.nn.Sequential(torch.nn.Linear(12, 1), torch.nn.Tanh(), torch.nn.Linear(1, 2))
        >>> optimiser = torch.optim.Adam(network.parameters(), 0.1)
        >>> plane = ib.InformationPlane(network, ["1"], (x, y))
        >>> for epoch in range(3):
        ...     plane.record(epoch)
        ...     optimiser.zero_grad()
        ...     torch.nn.functional.cross_entropy(network(x), y).backward()
        ...     optimiser.step()
        >>> plane.table[["epoch", "rate", "relevance"]].shape
        (3, 3)
    """

    def __init__(
        self,
        module: nn.Module,
        layers: Iterable[str | nn.Module],
        data: tuple[Any, Any],
        held_out: tuple[Any, Any] | None = None,
        *,
        epochs: int | None = None,
        snapshots: int = SNAPSHOTS,
        estimator: Callable[[Tensor, Any], Bounds] = binned_information,
    ) -> None:
        self._module = module
        self._layers = _named_layers(module, [layers] if isinstance(layers, str) else layers)
        self._data = {"training": data} if held_out is None else {"training": data, "held-out": held_out}
        are_pairs = all(isinstance(each, tuple | list) and len(each) == 2 for each in self._data.values())
        if not self._layers or not are_pairs:
            raise ValueError("the recorder needs at least one layer, and its data as (x, y)")
        self._estimator = estimator
        self._rows: list[dict[str, float | str]] = []
        self._has_warned = False
        self._due: set[int] | None = None
        checks.unused("without epochs", snapshots=epochs is None and snapshots != SNAPSHOTS)
        if epochs is not None:
            spaced = np.geomspace(1, checks.count("epochs", epochs), checks.count("snapshots", snapshots))
            self._due = {0, epochs, *spaced.round().astype(int).tolist()}

    @property
    def table(self) -> pd.DataFrame:
        """A row for each epoch, split and layer, with ``rate``, ``relevance``, its ``baseline`` and more."""
        return pd.DataFrame(self._rows)

    def __call__(self, row: Mapping[str, float]) -> None:
        self.record(int(row["epoch"]))

    def record(self, epoch: int) -> None:
        """Measure every layer now and add the result to ``table``, if this epoch is one to record.

        Args:
            epoch: The number of epochs trained so far.
        """
        if self._due is not None and epoch not in self._due:
            return
        for split, (x, y) in self._data.items():
            for name, activations in self._activations(x, len(y)).items():
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("always", CeilingWarning)
                    bounds = self._estimator(activations, y)
                if caught and not self._has_warned:
                    self._has_warned = True
                    warnings.warn(
                        f"layer {name!r}, epoch {epoch}: {caught[0].message}",
                        caught[0].category,
                        stacklevel=2,
                    )
                self._rows.append({"epoch": epoch, "split": split, "layer": name, **_columns(bounds)})

    def _activations(self, x: Any, rows: int) -> dict[str, Tensor]:
        outputs: dict[str, list[Tensor]] = {name: [] for name in self._layers}

        def keep(name: str, _module: nn.Module, _inputs: object, output: Any) -> None:
            output = output[0] if isinstance(output, tuple) else output
            output = output.sample() if isinstance(output, torch.distributions.Distribution) else output
            outputs[name].append(output.to("cpu", copy=True))

        module = self._module
        like = next(module.parameters(), torch.empty(0, device="cpu"))
        if isinstance(module, Pair) and not self._rows:
            module.encode(x)  # The first call makes trial runs, which the hooks must not see.
        with ExitStack() as stack:
            for name, layer in self._layers.items():
                stack.enter_context(layer.register_forward_hook(partial(keep, name)))
            for part in module.modules():
                stack.callback(setattr, part, "training", part.training)
            stack.enter_context(torch.no_grad())
            stack.enter_context(seeded(like.device, 0))
            module.eval()
            if isinstance(module, Pair):
                module.encode(x)
            else:
                for batch in checks.tensor("x", x).split(BATCH_ROWS):
                    module(batch.to(like.device, like.dtype if batch.is_floating_point() else None))
        for name, parts in outputs.items():
            if (found := sum(map(len, parts))) != rows:
                raise ValueError(
                    f"layer {name!r} gave {found} rows for {rows} labels; it must run once on each row"
                )
        return {name: torch.cat(parts) for name, parts in outputs.items()}


def _named_layers(module: nn.Module, layers: Iterable[str | nn.Module]) -> dict[str, nn.Module]:
    by_name = dict(module.named_modules())
    names = {part: name for name, part in by_name.items()}
    found = {}
    for layer in layers:
        name = names.get(layer) if isinstance(layer, nn.Module) else layer
        if name is None or name not in by_name:
            raise ValueError(
                f"the module has no layer {str(layer).splitlines()[0]!r}; it has {list(by_name)[1:]}"
            )
        found[name] = by_name[name]
    return found


def _columns(bounds: Bounds) -> dict[str, float | str]:
    if not isinstance(bounds, Bounds) or bounds.relevance is None:
        raise TypeError("the estimator must return a rate and a relevance, as binned_information does")
    rate, relevance = bounds.rate, bounds.relevance
    return {
        "rate": rate.value,
        "relevance": relevance.value,
        "baseline": math.nan if relevance.baseline is None else relevance.baseline,
        "ceiling": math.nan if rate.ceiling is None else rate.ceiling,
        "unit": rate.unit,
        "rate_kind": rate.kind,
        "relevance_kind": relevance.kind,
    }

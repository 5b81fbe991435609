"""torch's fused Adam, with the sorting of its tensors done once and not at every step."""

from collections import defaultdict
from typing import Any

import torch

SETTINGS = ("lr", "weight_decay", "eps", "amsgrad", "maximize")


class Adam(torch.optim.Adam):
    """Its state and its results are those of ``torch.optim.Adam(groups, fused=True)``.

    While ``failed`` is 1 no weight moves, and the host need not know.
    """

    def __init__(self, groups: list[Any], failed: torch.Tensor) -> None:
        super().__init__(groups, fused=True)
        self.failed = failed
        self.sorted: dict[Any, list[list[Any]]] = {}

    def step(self) -> None:  # type: ignore[override]
        with torch.no_grad():
            for number, group in enumerate(self.param_groups):
                reached = (number, *[each.grad is None for each in group["params"]])
                if reached not in self.sorted:
                    self.sorted[reached] = self._by_type(group)
                kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
                for parameters, means, squares, peaks, steps in self.sorted[reached]:
                    torch._foreach_add_(steps, 1)
                    kernel(
                        *(parameters, [each.grad for each in parameters], means, squares, peaks, steps),
                        beta1=group["betas"][0],
                        beta2=group["betas"][1],
                        **{name: group[name] for name in SETTINGS},
                        found_inf=self.failed,
                    )

    def _by_type(self, group: dict[str, Any]) -> list[list[Any]]:
        """The kernel takes tensors of one type at a time."""
        kinds, found = defaultdict(list), []
        for parameter in group["params"]:
            kinds[parameter.dtype].append(parameter)
        for parameters in kinds.values():
            reached, _, *state = lists = [[] for _ in range(6)]  # type: ignore[var-annotated]
            self._init_group({**group, "params": parameters}, *lists)
            found += [[reached, *state]] if reached else []
        return found

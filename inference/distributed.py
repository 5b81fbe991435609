"""The processes that share a fit under ``torchrun``. Alone, every method here does nothing."""

import atexit
import os
import socket
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch import distributed as dist

T = TypeVar("T")


@dataclass(frozen=True)
class Processes:
    rank: int = 0
    size: int = 1

    @classmethod
    def joined(cls, device: torch.device, named: bool) -> tuple["Processes", torch.device]:
        """Join the running process group, or ``torchrun``'s, and return this rank's device too."""
        if not dist.is_available() or not (dist.is_initialized() or "TORCHELASTIC_RUN_ID" in os.environ):
            return cls(), device
        if device.type == "cuda":
            torch.cuda.set_device(device := own_gpu(device, named, torch.cuda.device_count()))
        if not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
        if device.type == "cuda" and dist.get_backend() == "nccl":
            require_own_gpus(_gpus_of_all_ranks(device))
        return cls(dist.get_rank(), dist.get_world_size()), device

    def agreed(self, value: T) -> T:
        """Return the first rank's value."""
        box: list[Any] = [value]
        if self.size > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def require_same(self, settings: dict[str, Any]) -> None:
        """Raise on every rank unless all were asked for one fit."""
        if self.size > 1:
            everyone: list[Any] = [None] * self.size
            dist.all_gather_object(everyone, settings)
            if different := [
                name for name in settings if any(each.get(name) != everyone[0].get(name) for each in everyone)
            ]:
                raise ValueError(
                    f"the processes were given different {', '.join(different)}; "
                    "for a separate fit in each, pass distributed=False"
                )

    def copy_first(self, module: nn.Module) -> None:
        """Give every rank the first one's weights and buffers."""
        for tensor in module.state_dict().values() if self.size > 1 else ():
            dist.broadcast(tensor, 0)

    def add_up(self, tensors: list[Tensor]) -> None:
        """Replace each tensor by its sum over the ranks, in one message."""
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        dist.all_reduce(flat)
        for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(total.view_as(tensor))

    def part(self, items: Tensor) -> Tensor:
        """Return this rank's share of a batch. One of under two items a rank goes to all whole."""
        return (
            items
            if len(items) < 2 * self.size or self.size == 1
            else items.tensor_split(self.size)[self.rank]
        )


def own_gpu(device: torch.device, named: bool, gpus: int) -> torch.device:
    """Return the rank's GPU. A bare ``.cuda()`` puts a pair on GPU 0 in every rank, which is no choice."""
    chosen = device.index is not None and (named or device.index > 0)
    if chosen or "LOCAL_RANK" not in os.environ:
        return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)


def _gpus_of_all_ranks(device: torch.device) -> list[str]:
    """Ask over gloo, since NCCL is what would fail."""
    own = f"{socket.gethostname()} {torch.cuda.get_device_properties(device).uuid}"
    everyone = [""] * dist.get_world_size()
    group = dist.new_group(backend="gloo")
    dist.all_gather_object(everyone, own, group)
    dist.destroy_process_group(group)
    return everyone


def require_own_gpus(gpus: list[str]) -> None:
    """Raise if two ranks name one GPU."""
    for rank, gpu in enumerate(gpus):
        if (first := gpus.index(gpu)) != rank:
            raise ValueError(
                f"ranks {first} and {rank} share a GPU, which NCCL refuses; start one process for each GPU"
            )


ALONE = Processes()

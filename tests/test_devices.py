"""Public calls on a second device that holds values. Registering it is for life, so it gets a process."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from pyro_ib.inference.distributed import own_gpu, require_own_gpus


def python(*arguments):
    root = Path(__file__).parents[1]
    return subprocess.run([sys.executable, *arguments], cwd=root, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("arguments", "least"),
    [(["moved", "own-encoder", "subgraph"], 25)]
    + [pytest.param([mode], 300, marks=pytest.mark.slow) for mode in ("moved", "default", "narrow")],
    ids=["a few", "moved", "set_default_device", "no float64"],
)
def test_public_calls_run_on_a_second_device(arguments, least):
    result = python("-m", "tests.device_worker", *arguments)
    assert "FAILED" not in result.stdout, result.stdout
    assert int(re.search(r"(\d+) calls ran", result.stdout + result.stderr)[1]) >= least


@pytest.mark.slow
@pytest.mark.parametrize(
    ("misuse", "message"), [("x + x.cpu()", "standin:0 and cpu"), ("x.numpy()", "to numpy")]
)
def test_the_stand_in_refuses_what_a_gpu_would(misuse, message):
    program = f"import torch; from tests.stand_in import DEVICE; x = torch.ones(3).to(DEVICE); {misuse}"
    assert message in python("-c", program).stderr


@pytest.mark.parametrize(
    ("device", "named", "gpu"),
    [("cuda:0", False, 2), ("cuda", True, 2), ("cuda:0", True, 0), ("cuda:1", False, 1)],
)
def test_each_rank_takes_its_own_gpu_unless_one_was_chosen(device, named, gpu, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "2")
    assert own_gpu(torch.device(device), named, 4) == torch.device("cuda", gpu)


def test_two_ranks_on_one_gpu_are_named():
    require_own_gpus(["left a", "left b", "right a"])
    with pytest.raises(ValueError, match="ranks 0 and 2 share a GPU, which NCCL refuses"):
        require_own_gpus(["left a", "left b", "left a"])

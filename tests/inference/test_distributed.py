"""Two processes under torchrun, on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.distributed_worker import comparable, global_latent

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("torchrun")]


def torchrun(*arguments):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        place = ["--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *place]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": "1"}
    return subprocess.run(
        [*command, "-m", "tests.distributed_worker", *arguments],
        cwd=Path(__file__).parents[2],
        env={**os.environ, **loopback},
        capture_output=True,
        text=True,
        timeout=300,
    )


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run = torchrun(folder, "killed")
    assert (folder / "1.pt").exists(), run.stderr
    return folder, run, [torch.load(folder / f"{rank}.pt") for rank in (0, 1)]


def test_two_processes_have_the_gradients_and_the_beta_of_one(killed):
    expected = comparable()
    for rank in killed[2]:
        torch.testing.assert_close(rank["comparable"], expected)


def test_a_global_latent_counts_once_over_all_ranks(killed):
    expected = global_latent()
    for rank in killed[2]:
        torch.testing.assert_close(rank["global"], expected, rtol=1e-4, atol=1e-4)


def test_a_fit_that_is_not_distributed_is_each_ranks_own(killed):
    first, second = (torch.load(killed[0] / f"apart-{rank}.pt") for rank in (0, 1))
    assert not torch.equal(first["guide.encoder.head.weight"], second["guide.encoder.head.weight"])


def test_every_method_ends_the_same_on_both_ranks_and_one_writes(killed):
    folder, _, ranks = killed
    torch.testing.assert_close(*ranks, rtol=0, atol=0)
    assert [path.name for path in folder.glob("whole-*")] == ["whole-0"]


def test_killing_one_fails_the_run_which_then_resumes(killed):
    folder, run, ranks = killed
    assert run.returncode != 0
    assert not list(folder.glob("resumed-*"))
    assert torchrun(folder, "resumed").returncode == 0
    resumed = torch.load(folder / "resumed-1.pt")
    assert resumed["epochs"] in ([3, 4, 5], [2, 3, 4, 5])
    torch.testing.assert_close(resumed["state"], ranks[0]["whole"]["state"], rtol=0, atol=0)

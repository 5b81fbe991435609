"""Fits side by side give the serial run's results."""

import json
import subprocess
import sys
import time
import warnings

import joblib
import pandas as pd
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import pyro_ib as ib
from pyro_ib.cli.main import app
from pyro_ib.inference.jobs import device_for, each_fit
from tests.cases import assert_same_state, blobs, ceb, communities, one_line_error, shop, small_vib, snapshot
from tests.inference.test_replay import regression

pytestmark = [
    pytest.mark.filterwarnings("ignore:the chosen fit is no better"),
    pytest.mark.xdist_group("jobs"),
]
X, Y = blobs()
SWEEPS = {
    "vib": (small_vib, (X, Y)),
    "own": (ceb, (X, Y)),
    "graph": (lambda: ib.GIB(4, 3, latent=2), communities(val_mask=torch.arange(60) >= 30)),
}


def swept(name, **options):
    build, data = SWEEPS[name]
    return ib.sweep(build, data, [0, 0.1], seeds=2, epochs=3, progress=False, **options)


def assert_same(found, serial):
    pd.testing.assert_frame_equal(found.runs, serial.runs, check_exact=True)
    pd.testing.assert_frame_equal(found.history, serial.history, check_exact=True)
    assert_same_state(found.best, snapshot(serial.best))
    assert found.history.attrs == serial.history.attrs


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vib", "own", "graph"])
def test_two_processes_give_the_serial_result(name):
    with joblib.parallel_config(backend="loky", inner_max_num_threads=1):
        assert_same(swept(name, n_jobs=2), swept(name))


def test_threads_take_turns_at_pyros_handlers():
    with joblib.parallel_config(backend="threading"):
        assert_same(swept("vib", n_jobs=2), swept("vib"))


@pytest.mark.slow
def test_a_dask_cluster_gives_the_serial_result():
    from distributed import Client, LocalCluster

    local = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with LocalCluster(n_workers=2, threads_per_worker=2, **local) as cluster, Client(cluster) as client:
        with joblib.parallel_config(backend="dask"):
            found = swept("own", n_jobs=-1)
        assert any(client.run(lambda: "pyro_ib.inference.fit" in sys.modules).values())
    assert_same(found, swept("own"))


def test_an_autoguide_keeps_its_model_both_ways():
    def work(pair, **options):
        return ib.fit(pair, (X, X[:, 0]), epochs=2, seed=0, progress=False, **options)

    [(serial, _)], [(away, _)] = (each_fit([(work, regression())], n, None) for n in (1, 2))
    assert away.predict(X).equal(serial.predict(X))


def test_a_workers_warnings_and_errors_reach_the_caller():
    class Complaining(nn.Linear):
        def forward(self, x):
            if self.training:
                warnings.warn("from the encoder", stacklevel=1)
            return super().forward(x)

    pair = small_vib(encoder=Complaining(4, 4))
    with pytest.warns(UserWarning, match="from the encoder"):
        ib.sweep(pair, (X, Y), [0.1], seeds=2, epochs=1, n_jobs=2, progress=False)
    with one_line_error("particles must be"):
        swept("vib", n_jobs=2, particles=0)


@pytest.mark.parametrize("n_jobs", [0, 1.5, True, "2"])
def test_a_wrong_number_of_jobs_is_named(n_jobs):
    with one_line_error("n_jobs must be"):
        swept("vib", n_jobs=n_jobs)


def test_cards_take_turns_unless_one_is_named():
    assert [device_for(number, "cuda", 2) for number in range(3)] == ["cuda:0", "cuda:1", "cuda:0"]
    assert [device_for(1, *case) for case in (("auto", 2), ("auto", 0), ("cuda:0", 2), ("cpu", 2))] == [
        *("cuda:1", "auto", "cuda:0", "cpu")
    ]


@pytest.mark.slow
def test_the_commands_jobs_change_no_figure(tmp_path):
    shop().to_csv(table := tmp_path / "shop.csv", index=False)
    common = [
        "sweep",
        "vib",
        str(table),
        "--target",
        "kind",
        "--betas",
        "0,0.1",
        "--seeds",
        "1",
        "--epochs",
        "2",
    ]
    for jobs in "12":
        result = CliRunner().invoke(app, [*common, "--jobs", jobs, "--out", str(tmp_path / jobs)])
        assert result.exit_code == 0, result.output
    for name in ("sweep.csv", "metrics.json", "run.json"):
        assert (tmp_path / "1" / name).read_text() == (tmp_path / "2" / name).read_text()
    assert "jobs" not in json.loads((tmp_path / "2" / "run.json").read_text()), "a run resumes with any"


CALLER = """
import sys, time
import pyro_ib as ib
from pyro_ib.inference.jobs import each_fit

def write(pair, path=sys.argv[1], **options):
    for _ in range(1200):
        with open(path, "a") as file:
            file.write(".")
        time.sleep(0.05)

list(each_fit([(write, ib.VIB(2, 2, hidden=()))], 2, None))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_workers_stop_writing_when_their_caller_is_terminated(tmp_path):
    written = tmp_path / "written"
    with subprocess.Popen([sys.executable, "-c", CALLER, written], stderr=subprocess.DEVNULL) as caller:
        while not written.exists() and caller.poll() is None:
            time.sleep(0.1)
        caller.terminate()
    time.sleep(1)
    size = written.stat().st_size
    time.sleep(1)
    assert written.stat().st_size == size

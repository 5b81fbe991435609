"""The time and peak memory of a default GIB fit on Cora, beside PyG's GAT. Each runs in a new process."""

import multiprocessing
import resource
import time
from argparse import Namespace

import pandas as pd
import torch

from benchmarks import graphs
from benchmarks.common import options, print_table
from benchmarks.gib_robustness import trained


def measure(arguments: Namespace, model: str) -> dict[str, float]:
    torch.set_num_threads(arguments.threads)
    data = graphs.load(arguments.data, "Cora")
    start = time.perf_counter()
    trained(model, data, arguments.seeds[0], device=arguments.device)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return {"seconds": time.perf_counter() - start, "peak of the process (GB)": peak}


def main() -> None:
    arguments = options(__doc__, seeds=1).parse_args()
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = {model: pool.apply(measure, (arguments, model)) for model in ("GAT", "GIB-Bern", "GIB-Cat")}
    table = pd.DataFrame(rows).T
    table["time over GAT's"] = table["seconds"] / table["seconds"]["GAT"]
    print_table(f"A whole fit on Cora, {arguments.threads} threads", table.round(2))


if __name__ == "__main__":
    main()

"""The time and peak memory of a default GIB fit beside PyG's GAT, and as the graph grows."""

import multiprocessing
import resource
import time
from argparse import Namespace

import pandas as pd
import torch

from benchmarks import graphs
from benchmarks.common import options, print_table
from benchmarks.gib_robustness import trained


def measure(arguments: Namespace, model: str, nodes: int | None = None) -> dict[str, float]:
    torch.set_num_threads(arguments.threads)
    data = graphs.generated(nodes, 10 * nodes) if nodes else graphs.load(arguments.data, "Cora")
    if nodes:
        data.val_mask = data.train_mask.flip(0)
    trained(model, graphs.unlike_neighbours(100), 0)  # Slow imports are not timed.
    start = time.perf_counter()
    trained(model, data, arguments.seeds[0], device=arguments.device)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return {"seconds": time.perf_counter() - start, "peak of the process (GB)": peak}


def main() -> None:
    arguments = options(__doc__, seeds=1).parse_args()
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = {model: pool.apply(measure, (arguments, model)) for model in ("GAT", "GIB-Bern", "GIB-Cat")}
        sizes = {f"{n:,} nodes": pool.apply(measure, (arguments, "GIB-Bern", n)) for n in (4000, 40_000)}
    table = pd.DataFrame(rows).T
    table["time over GAT's"] = table["seconds"] / table["seconds"]["GAT"]
    print_table(f"A whole fit on Cora, {arguments.threads} threads", table.round(2))
    table = pd.DataFrame(sizes).T
    print_table("Generated graphs", table.assign(ratio=table["seconds"] / table["seconds"].min()).round(2))


if __name__ == "__main__":
    main()

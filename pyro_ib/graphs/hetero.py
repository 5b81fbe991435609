"""A ``HeteroData`` with one labelled type of node, laid out as one ordinary graph.

Each type of node gets its own columns of ``x``, and a column that flags it, so a linear map of the result is
a separate encoder for each type. Each type of edge gets a flag in ``edge_attr``. The labelled type's nodes
come first, and the edges follow the order of ``edge_types``.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from pyro_ib.graphs import reading
from pyro_ib.utils import checks

EdgeType = tuple[str, ...]
"""The type of the source, the name of the relation, and the type of the target."""
MASKS = ("train_mask", "val_mask", "test_mask")


@dataclass(frozen=True)
class HeteroLayout:
    """The types that a pair was built for.

    Attributes:
        node_types: Their names, from the labelled one.
        widths: The width of each one's features, which is 0 if it has none.
        edge_features: The width of the edges' own ``edge_attr``, or 0 if that is not read.
    """

    node_types: tuple[str, ...]
    widths: tuple[int, ...]
    edge_types: tuple[EdgeType, ...]
    edge_features: int

    @classmethod
    def chosen(
        cls,
        in_features: Mapping[str, int],
        labelled_type: str | None,
        edge_types: Sequence[Sequence[str]] | None,
        edge_features: int,
    ) -> "HeteroLayout":
        """Check a user's arguments."""
        if edge_types is None:
            raise ValueError("with a dict of in_features, give edge_types=data.edge_types too")
        if labelled_type not in in_features:
            raise ValueError(f"labelled_type must be one of {list(in_features)}, not {labelled_type!r}")
        for each in edge_types:
            if len(each) != 3 or each[0] not in in_features or each[2] not in in_features:
                raise ValueError(
                    f"an edge type is (source, relation, target) among {list(in_features)}, not {each!r}"
                )
        names = sorted(in_features, key=lambda name: name != labelled_type)
        widths = [checks.count(f"in_features[{name!r}]", in_features[name], least=0) for name in names]
        return cls(tuple(names), tuple(widths), tuple(map(tuple, edge_types)), edge_features)

    @property
    def columns(self) -> int:
        """The width of the joint ``x``."""
        return sum(self.widths) + len(self.widths)

    @property
    def edge_columns(self) -> int:
        """The width of the joint ``edge_attr``."""
        return len(self.edge_types) + self.edge_features

    def blocks(self, x: Any) -> list[tuple[slice, slice]]:
        """Return each type's nodes and its columns of features, given the joint ``x`` as NumPy or SciPy."""
        starts = [0, *accumulate(width + 1 for width in self.widths)]
        ends = [0, *accumulate(int(x[:, [flag]].sum()) for flag in starts[:-1])]
        return [
            (slice(ends[index], ends[index + 1]), slice(starts[index] + 1, starts[index + 1]))
            for index, width in enumerate(self.widths)
            if width and ends[index + 1] > ends[index]
        ]

    def joined(self, data: Any) -> Any:
        """Return one ``Data``, whose ``labelled_nodes`` counts the nodes of the labelled type."""
        from torch_geometric.data import Data  # PyG is slow to import.

        self._require_known_types(data)
        counts = {name: self._count(data, name) for name in self.node_types}
        stores = [data[name] for name in (*self.node_types, *self.edge_types) if name in self._types_in(data)]
        parts = [part for store in stores for part in reading.parts(store)]
        if any(getattr(part, "requires_grad", False) for part in parts):
            structure = self._structure(data, counts)
        else:
            structure = reading.cached(parts, (self, *counts.values()), lambda: self._structure(data, counts))

        labelled, nodes = data[self.node_types[0]], sum(counts.values())
        own = counts[self.node_types[0]]
        joint = Data(**structure, labelled_nodes=own)
        if (
            y := reading.masked_targets(labelled, torch.ones(own, dtype=torch.bool, device="cpu"))
        ) is not None:
            joint.y = torch.cat([y, y.new_full((nodes - own, *y.shape[1:]), torch.nan)])
        for name in MASKS:
            if name in labelled:
                joint[name] = padded(reading.node_mask(name, labelled[name], own), nodes)
        if "batch_size" in labelled:
            joint.batch_size = labelled["batch_size"]
        return joint

    def listed_edges(self, data: Any) -> tuple[list[EdgeType], np.ndarray]:
        """Return the type of each of the joint graph's edges, and its ends as numbered within their types."""
        ends = {
            each: data[each].edge_index.cpu().numpy() for each in self.edge_types if each in data.edge_types
        }
        types = [each for each, index in ends.items() for _ in range(index.shape[1])]
        return types, np.concatenate([np.zeros((2, 0), np.int64), *ends.values()], 1)

    @staticmethod
    def _types_in(data: Any) -> list[Any]:
        return [*data.node_types, *data.edge_types]

    def _require_known_types(self, data: Any) -> None:
        if unknown := [
            each for each in self._types_in(data) if each not in (*self.node_types, *self.edge_types)
        ]:
            raise ValueError(f"the graph has the type {unknown[0]!r}, which the pair was not built for")
        if self.node_types[0] not in data.node_types:
            raise ValueError(f"the graph has no nodes of the labelled type, {self.node_types[0]!r}")
        with_labels = [name for name in data.node_types if "y" in data[name]]
        if with_labels and self.node_types[0] not in with_labels:
            raise ValueError(f"the labels are on the type {with_labels[0]!r}; give that as labelled_type")

    @staticmethod
    def _count(data: Any, name: str) -> int:
        if name not in data.node_types:
            return 0
        if "x" not in data[name] and "num_nodes" not in data[name]:
            raise ValueError(f"the nodes of type {name!r} have no x, so set data[{name!r}].num_nodes")
        return int(data[name].num_nodes)

    def _structure(self, data: Any, counts: dict[str, int]) -> dict[str, Tensor | None]:
        """Return all the joint graph's tensors but its labels and masks."""
        present = [data[name] for name in self.node_types if counts[name]]
        batched = all("batch" in store for store in present)
        batch = torch.cat([store["batch"] for store in present]) if batched else None
        return {"x": self._features(data, counts), "batch": batch, **self._edges(data, counts)}

    def _features(self, data: Any, counts: dict[str, int]) -> Tensor:
        given = [getattr(data[name], "x", None) if counts[name] else None for name in self.node_types]
        blocks = []
        for name, width, x in zip(self.node_types, self.widths, given, strict=True):
            rows = reading.feature_rows(x, width, f"the x of {name!r}") if counts[name] else None
            own = sparse.coo_array((counts[name], width) if rows is None else rows)
            blocks.append(sparse.hstack([sparse.coo_array(np.ones((counts[name], 1), np.float32)), own]))
        joint = sparse.block_diag(blocks, "coo")
        places = torch.from_numpy(np.stack([joint.row, joint.col]).astype(np.int64))
        x = torch.sparse_coo_tensor(places, joint.data, joint.shape, check_invariants=False, device="cpu")
        if not any(getattr(each, "requires_grad", False) for each in given):
            return x.coalesce()
        x = x.to_dense()
        present = [each for each, width in zip(given, self.widths, strict=True) if width and each is not None]
        for (nodes, columns), each in zip(self.blocks(joint.tocsr()), present, strict=True):
            x[nodes, columns] = each.cpu()
        return x

    def _edges(self, data: Any, counts: dict[str, int]) -> dict[str, Tensor]:
        first_node = dict(zip(counts, accumulate(counts.values(), initial=0), strict=False))
        indices = [torch.zeros(2, 0, dtype=torch.long, device="cpu")]
        weights = [torch.zeros(0, device="cpu")]
        attrs = [torch.zeros(0, self.edge_columns, device="cpu")]
        for number, edge_type in enumerate(self.edge_types):
            if edge_type not in data.edge_types:
                continue
            store, ends = data[edge_type], (edge_type[0], edge_type[2])
            index = reading.node_pairs(
                f"the edge_index of {edge_type}", store.edge_index, [counts[end] for end in ends]
            )
            edges = index.shape[1]
            indices.append(torch.from_numpy(index + [[first_node[end]] for end in ends]))

            weight = reading.edge_weights(getattr(store, "edge_weight", None), edges)
            weights.append(torch.ones(edges, device="cpu") if weight is None else weight.cpu())

            flags = torch.zeros(edges, len(self.edge_types), device="cpu")
            flags[:, number] = 1
            own = (
                reading.edge_rows(store.edge_attr, edges, self.edge_features)
                if "edge_attr" in store
                else None
            )
            attrs.append(
                torch.cat(
                    [flags, flags.new_zeros(edges, self.edge_features) if own is None else own.cpu()], 1
                )
            )
        return {
            "edge_index": torch.cat(indices, 1),
            "edge_weight": torch.cat(weights),
            "edge_attr": torch.cat(attrs),
        }


def padded(mask: Tensor, nodes: int) -> Tensor:
    """Extend a mask over the labelled type's nodes to all the nodes."""
    return torch.nn.functional.pad(mask, (0, nodes - len(mask)))

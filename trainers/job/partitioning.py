"""Partitions variables by row and assigns the partitions to parameter servers."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

_PARTITIONS_PER_SERVER = 4  # Enough to balance the server loads.
_MIN_PARTITION_SIZE = 2**16  # In elements; RPC overhead dominates for smaller partitions.
MAX_PARTITION_SIZE = 2**27  # In elements; gRPC limits a message to 2 GB.


class VariablePartition(NamedTuple):
    variable_index: int  # Index into the model's `checkpointed_weights`.
    rows: slice
    size: int
    server_index: int


def partition_variables(
    shapes: Sequence[Sequence[int]], server_count: int
) -> list[VariablePartition]:
    """Splits large variables by row and assigns each partition to the least loaded server.

    Partitions are assigned largest first, and returned sorted by variable index and row.
    """
    target_size = sum(map(math.prod, shapes)) // (server_count * _PARTITIONS_PER_SERVER)
    max_size = min(max(target_size, _MIN_PARTITION_SIZE), MAX_PARTITION_SIZE)
    new_partitions = split_variables(shapes, max_size)
    loads, partitions = [0] * server_count, []
    for partition in sorted(new_partitions, key=lambda partition: -partition.size):
        server_index = loads.index(min(loads))
        loads[server_index] += partition.size
        partitions.append(partition._replace(server_index=server_index))
    return sorted(partitions, key=lambda p: (p.variable_index, p.rows.start))


def compute_server_loads(shapes: Sequence[Sequence[int]], server_count: int) -> list[int]:
    """Returns the parameter count of each server."""
    loads = [0] * server_count
    for partition in partition_variables(shapes, server_count):
        loads[partition.server_index] += partition.size
    return loads


def split_variables(shapes: Sequence[Sequence[int]], max_size: float) -> list[VariablePartition]:
    """Splits each variable by row into equal partitions of about `max_size` elements or fewer."""
    partitions = []
    for variable_index, (row_count, *row_shape) in enumerate(shapes):
        row_size = math.prod(row_shape)
        count = max(1, min(row_count, math.ceil(row_count * row_size / max_size)))
        for start, stop in itertools.pairwise(row_count * i // count for i in range(count + 1)):
            size = (stop - start) * row_size
            partitions.append(VariablePartition(variable_index, slice(start, stop), size, 0))
    return partitions

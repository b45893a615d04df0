"""What `mlx.launch` tells a process through its environment. Cheap to import and to ask."""

import json
import os
from functools import cache
from pathlib import Path

from mlxrt.errors import LoadError


@cache
def ports() -> frozenset[int]:
    """The TCP ports on which the ranks meet. There are none for a process on its own."""
    if "MLX_MPI_LIBNAME" in os.environ and "OMPI_COMM_WORLD_RANK" in os.environ:
        raise LoadError("mlxrt does not run over MPI: launch it with --backend ring or jaccl")
    if "MLX_RANK" not in os.environ:
        return frozenset()
    try:
        addresses = os.environ.get("MLX_JACCL_COORDINATOR", "").split()
        hostfile = os.environ.get("MLX_HOSTFILE")
        if hostfile:
            hosts = json.loads(Path(hostfile).read_text().strip() or "[]")  # empty for one host
            addresses += [address for host in hosts if len(hosts) > 1 for address in host]
        return frozenset(int(address.rpartition(":")[2]) for address in addresses)
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise LoadError(f"cannot read the ranks' addresses ({error}): use mlx.launch") from error


def is_launched() -> bool:
    return bool(ports())

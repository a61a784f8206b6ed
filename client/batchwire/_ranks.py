"""Finding this process's place in a distributed job."""

import os
import sys

from batchwire._core.errors import RequestError

# Rank, size, and a variable that must be set for them to count. SLURM sets its pair in a batch
# script too, where only one process runs.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_STEP_NODELIST"),
)


def _variable(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise RequestError(f"the environment variable {name} must be a whole number, got {text!r}")
    return int(text) if text else None


def find_rank() -> tuple[int, int]:
    """The rank and the world size, from torch.distributed or else from the launcher."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    for rank_name, size_name, needed in _LAUNCHERS:
        size = _variable(size_name) if os.environ.get(needed) else None
        if size is None:
            continue
        rank = _variable(rank_name)
        if rank is None and size > 1:
            raise RequestError(
                f"{size_name} is {size}, but {rank_name} is not set. Initialise torch.distributed "
                "before the first batch, or pass rank and world_size to the Loader."
            )
        if (rank or 0) >= size:
            raise RequestError(f"{rank_name} is {rank}, but {size_name} is only {size}")
        return rank or 0, size
    if _variable("RANK"):
        raise RequestError(
            "RANK is set, but WORLD_SIZE is not. Set both, or pass rank and world_size."
        )
    return 0, 1

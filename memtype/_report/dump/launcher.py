"""Reads this process's rank and run from the variables that the job's launcher sets."""

import os
import zlib

RUN = "_MEMTYPE_RUN"
"""The environment variable that hands the id of a run down to child processes."""
OWN = "own-"
"""The prefix of run ids that memtype made up. Such ids can differ between one job's ranks."""

# Launchers can be nested, so these are tried from the innermost to the outermost. Under srun, for
# example, torchrun's workers inherit Slurm's rank, which numbers the node and not the worker.
_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("PMIX_RANK", "SLURM_NTASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
_JOB_IDS = (
    ("TORCHELASTIC_RUN_ID",),
    # Tried before PMIX_NAMESPACE, which in Open MPI 4 has only 16 random bits.
    ("OMPI_MCA_orte_precondition_transports",),
    ("PMIX_NAMESPACE",),
    ("SLURM_JOB_ID", "SLURM_STEP_ID"),
)


def _number(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    return int(text) if text.isdecimal() and len(text) < 19 else None


def placement() -> tuple[int | None, int | None]:
    """The rank and the number of ranks, each None where no launcher gives it."""
    for rank_name, size_name in _VARIABLES:
        if (rank := _number(rank_name)) is not None:
            return rank, _number(size_name)
    return None, None


def local_rank() -> int:
    """The rank among those of this host; 0 where no launcher gives it."""
    return next((number for name in _LOCAL_RANKS if (number := _number(name)) is not None), 0)


def who() -> str:
    """The name by which messages refer to this process."""
    rank = placement()[0]
    return f"pid {os.getpid()}" if rank is None else f"rank {rank}"


def take(variable: str, resource: str) -> bool:
    """Claims a file or a port for this process. Returns False if an ancestor has claimed it.

    The claim is stored in the environment variable `variable`, which child processes inherit.
    """
    pid, _, taken = os.environ.get(variable, "").partition(" ")
    if taken == resource and pid != str(os.getpid()):
        return False
    os.environ[variable] = f"{os.getpid()} {resource}"
    return True


def new_run() -> str:
    return OWN + os.urandom(6).hex()


_own_run = new_run()


def run() -> str:
    """The run's id: the launcher's, or else one that `memtype run` or the first process made up."""
    for names in _JOB_IDS:
        values = [os.environ.get(name, "") for name in names]
        # "none" is torchrun's default id, so it does not identify a run.
        if all(values) and values != ["none"]:
            # Hash the value, because Open MPI also uses it as the secret key for the job's traffic.
            return f"job-{zlib.crc32(os.fsencode('.'.join(values))):08x}"
    return os.environ.get(RUN) or _own_run

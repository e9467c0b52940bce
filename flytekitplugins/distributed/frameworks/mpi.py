"""mpi4py, for which mpirun starts and connects the ranks."""

from .torch import Torch


class Mpi(Torch):
    """Prepares a rank for torch as well, since programs often use the two together."""

    requires = ("mpi4py", "mpi")
    needs_mpirun = True

    @staticmethod
    def is_peer_error(class_names: set[str], text: str) -> bool:
        return "RuntimeError" in class_names and "MPI_ERR_PROC" in text


FRAMEWORK = Mpi

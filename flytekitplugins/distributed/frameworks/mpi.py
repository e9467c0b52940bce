"""MPI support through mpi4py. mpirun starts and connects the ranks."""

import sys

from .framework import Blame, KnownError
from .torch import Torch


class Mpi(Torch):
    """Sets up an MPI rank. It also sets the rank up for torch, since programs often use the two together."""

    requires = ("mpi4py", "mpi")
    needs_mpirun = True
    known_errors = (KnownError("MPI_ERR_PROC", Blame.PEER),)

    def abandon(self) -> None:
        super().abandon()
        if "mpi4py.MPI" in sys.modules:
            from mpi4py.run import set_abort_status

            set_abort_status(1)  # Without an abort status, exiting calls MPI_Finalize, which waits for all ranks.


FRAMEWORK = Mpi

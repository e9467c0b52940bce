import sys

from .pytorch import Torch


class Mpi(Torch):
    """mpirun has done the wiring. torch works beside it."""

    requires = ("mpi4py", "mpi")

    def finish(self) -> None:
        super().finish()
        mpi = sys.modules.get("mpi4py.MPI")
        # A rank that we started leaves without the interpreter's shutdown, where mpi4py would do this.
        if mpi and not self.in_place and mpi.Is_initialized() and not mpi.Is_finalized():
            mpi.Finalize()

"""Tells the CUDA errors that a program causes from those that its host may have caused. The first match is used.

A program's error would recur, so Flyte does not retry it. Every other error is retryable, since the next attempt may
get another node. That includes the errors that either could have caused, and any that a later CUDA adds. The texts are
those of ``cudaGetErrorString()`` in CUDA 13.0.
"""

from .devices import CHECK_THE_DRIVER
from .framework import Blame, KnownError

#: What torch, NCCL, Triton, XLA and compiled extensions put before CUDA's text.
_CUDA_SAYS = (
    r"((CUDA|HIP)( driver| runtime)? (error|failure) ?(\d*|\([^)]*\)) ?: |(CUDA|HIP) failure[ \d]*'"
    r"|Error \[(CUDA|HIP)\]: |CUDA_ERROR_\w+: )"
)
_FIND_THE_KERNEL = "Kernels run later than the lines that start them, so set CUDA_LAUNCH_BLOCKING=1 to get the line."
_CHECK_THE_HOST = "If it happens again on this host, take the host out of service."
_MAY_BE_THE_HOST = f"The GPU or its driver may be at fault. {_CHECK_THE_HOST}"

_MISUSE = (
    # These are bad arguments.
    "invalid (argument|configuration|pitch|host pointer|channel|copy direction|address of|resource handle|OpenGL)",
    "invalid device (symbol|pointer|ordinal|context)",
    "memory size or pointer value too large|one or more resources|attempted introspection",
    "profiler |feature not yet implemented|device emulation mode|incompatible driver context",
    "invalid (texture|surface)|texture is not bound|(cannot )?fetch from|linear filtering|read as normalized",
    "duplicate (global variable|texture|surface)|file not found|shared object symbol|PTX JIT compilation was disabled",
    # These are calls in the wrong order.
    "array is mapped|resource (already|not) |part or all of the requested memory|pointer does not correspond",
    "peer access (is already|has not been) enabled|cannot set while device is active|the function handle is not loaded",
    # These are faulty kernels, and launches that no GPU could carry out.
    "incorrect use of __syncthreads|__global__ function call|launch (would exceed|failed because|uses incompatible)",
    "too many (resources requested|blocks)|a kernel launch error has occurred due to cluster",
    "cudaDeviceSynchronize failed because|the provided PTX contains|unsupported interaction between",
    "operation not supported on global/shared|tensor memory not completely freed",
    # These break the rules for capturing a CUDA graph.
    "operation not permitted (when stream is capturing|on an event)|operation (would|failed due to a previous error)",
    "capture was not ended|capturing stream has|dependency created on|attempt to terminate|the graph update was not",
    "CUBLAS_STATUS_(INVALID_VALUE|NOT_SUPPORTED)",
)

CUDA_ERRORS: tuple[KnownError, ...] = (
    KnownError(
        f"({_CUDA_SAYS}|CUDA |HIP )out of memory|Failed to CUDA [cm]alloc|CUBLAS_STATUS_ALLOC_FAILED",
        Blame.OWN,
        "The GPU is out of memory. Use a smaller batch, mixed precision or activation checkpointing, and check that "
        "each rank uses only its own device.",
    ),
    KnownError(
        "device-side assert triggered",
        Blame.OWN,
        f"A kernel's check failed, most often on a label or an index that is out of range. {_FIND_THE_KERNEL}",
    ),
    KnownError("illegal memory access|misaligned address", Blame.OWN, _FIND_THE_KERNEL),
    # NCCL's own calls get this error where the NVSwitches need a reset.
    KnownError(r"CUDA failure[ \d]*'invalid argument", Blame.OWN, _MAY_BE_THE_HOST, retryable=True),
    KnownError(f"{_CUDA_SAYS}({'|'.join(_MISUSE)})", Blame.OWN),
    KnownError(
        "uncorrectable (ECC|NVLink) error",
        Blame.OWN,
        f"The GPU's hardware has failed. {_CHECK_THE_HOST}",
        retryable=True,
    ),
    KnownError(
        f"{_CUDA_SAYS}(no kernel image|invalid device function)",
        Blame.OWN,
        "The build has no code for this host's GPU. Install one that has, or ask for another kind of GPU.",
        retryable=True,
    ),
    KnownError(
        f"{_CUDA_SAYS}(CUDA driver |API call is not|system has unsupported|forward compat|the provided PTX|no CUDA-cap)"
        # torch has its own words for a CUDA that does not start.
        "|NVIDIA driver on your system|CUDA driver initialization failed|No (CUDA|HIP) GPUs are available",
        Blame.OWN,
        CHECK_THE_DRIVER,
        retryable=True,
    ),
    KnownError(
        f"{_CUDA_SAYS}|CUDA unknown error|Unexpected error from cudaGetDeviceCount|ncclUnhandledCudaError"
        r"|CU(DNN|FFT|SOLVER)_\w*(EXEC\w*_FAILED|INTERNAL_ERROR|NOT_INITIALIZED)",
        Blame.OWN,
        f"{_MAY_BE_THE_HOST} If it happens on other hosts too, suspect the program. {_FIND_THE_KERNEL}",
        retryable=True,
    ),
)

"""Every error of CUDA's runtime has a class. The real library gives the list and the texts, even with no GPU."""

import ctypes
import signal
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from flytekitplugins.distributed.diagnosis.exceptions import capture, of_exit
from flytekitplugins.distributed.diagnosis.faults import Kind
from tests.rigs.components import missing
from tests.runtime.failures.gpu_errors import CUDA, aborted, nccl

#: The names lack their prefix "cudaError". These errors would recur on any node.
THE_PROGRAMS = """
    InvalidValue MemoryAllocation ProfilerDisabled ProfilerNotInitialized ProfilerAlreadyStarted ProfilerAlreadyStopped
    InvalidConfiguration InvalidPitchValue InvalidSymbol InvalidHostPointer InvalidDevicePointer InvalidTexture
    InvalidTextureBinding InvalidChannelDescriptor InvalidMemcpyDirection AddressOfConstant TextureFetchFailed
    TextureNotBound SynchronizationError InvalidFilterSetting InvalidNormSetting MixedDeviceExecution NotYetImplemented
    MemoryValueTooLarge InvalidSurface DuplicateVariableName DuplicateTextureName DuplicateSurfaceName
    IncompatibleDriverContext MissingConfiguration LaunchMaxDepthExceeded LaunchFileScopedTex LaunchFileScopedSurf
    SyncDepthExceeded LaunchPendingCountExceeded InvalidDevice DeviceUninitialized ArrayIsMapped AlreadyMapped
    AlreadyAcquired NotMapped NotMappedAsArray NotMappedAsPointer InvalidGraphicsContext JitCompilationDisabled
    UnsupportedDevSideSync FileNotFound SharedObjectSymbolNotFound InvalidResourceHandle LossyQuery IllegalAddress
    LaunchOutOfResources LaunchIncompatibleTexturing PeerAccessAlreadyEnabled PeerAccessNotEnabled SetOnActiveProcess
    Assert HostMemoryAlreadyRegistered HostMemoryNotRegistered MisalignedAddress InvalidAddressSpace
    CooperativeLaunchTooLarge TensorMemoryLeak CdpVersionMismatch StreamCaptureUnsupported StreamCaptureInvalidated
    StreamCaptureMerge StreamCaptureUnmatched StreamCaptureUnjoined StreamCaptureIsolation StreamCaptureImplicit
    CapturedEvent StreamCaptureWrongThread GraphExecUpdateFailure InvalidClusterSize FunctionNotLoaded
    InvalidResourceType InvalidResourceConfiguration
"""
#: These come from the hardware, the driver or the node's services.
THE_NODES = """
    DevicesUnavailable NoDevice DeviceNotLicensed SoftwareValidityNotEstablished StartupFailure ECCUncorrectable
    DeviceAlreadyInUse NvlinkUncorrectable JitCompilerNotFound OperatingSystem SystemNotReady SystemDriverMismatch
    CompatNotSupportedOnDevice MpsConnectionFailed MpsRpcFailure MpsServerNotReady MpsMaxClientsReached
    MpsMaxConnectionsReached MpsClientTerminated ExternalDevice
"""
#: Either can cause these, or they depend on the node's kind of GPU or driver.
DOUBTFUL = """
    InitializationError CudartUnloading StubLibrary InsufficientDriver CallRequiresNewerDriver PriorLaunchFailure
    InvalidDeviceFunction InvalidKernelImage MapBufferObjectFailed UnmapBufferObjectFailed NoKernelImageForDevice
    UnsupportedLimit PeerAccessUnsupported InvalidPtx UnsupportedPtxVersion UnsupportedExecAffinity Contained
    InvalidSource SharedObjectInitFailed IllegalState SymbolNotFound NotReady LaunchTimeout ContextIsDestroyed
    TooManyPeers HardwareStackError IllegalInstruction InvalidPc LaunchFailure NotPermitted NotSupported
    CdpNotSupported Timeout Unknown ApiFailureBase
"""


class OpError(Exception):
    """TensorFlow's errors are known by the name of this base class."""


@pytest.fixture(scope="module")
def errors():
    """The code and the text of each error, by name."""
    files = sorted(Path(find_spec("torch").origin).parents[1].glob("nvidia/*/lib/libcudart.so.*"))
    runtime = ctypes.CDLL(str(files[-1] if files else missing("this torch has no CUDA runtime")))
    runtime.cudaGetErrorName.restype = runtime.cudaGetErrorString.restype = ctypes.c_char_p
    names = {code: runtime.cudaGetErrorName(code).decode() for code in range(1, 20_000)}
    return {
        name.removeprefix("cudaError"): (code, runtime.cudaGetErrorString(code).decode())
        for code, name in names.items()
        if name.startswith("cudaError")
    }


def faults_for(code, text):
    """Returns the error as each library raises it, and as torch's watchdog prints it before it aborts."""
    from_torch = f"CUDA error: {text}\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."
    raised = [
        torch.AcceleratorError(from_torch),
        RuntimeError(f"CUDA driver error: {text}"),
        RuntimeError(f"CUDA error (flash_fwd_launch_template.h:188): {text}"),
        RuntimeError(f"CUDA failure {code}: {text} ; GPU=0"),
        RuntimeError(f"Triton Error [CUDA]: {text}"),
        torch.distributed.DistBackendError(nccl(*CUDA, f"Cuda failure '{text}'")),
        torch.distributed.DistBackendError(nccl(*CUDA, f"Cuda failure {code} '{text}'")),
        RuntimeError(f"INTERNAL: Failed to launch a kernel: CUDA_ERROR_SOME_NAME: {text}"),
        OpError(f"Failed to launch a kernel: CUDA_ERROR_SOME_NAME: {text}"),
    ]
    return [*map(capture, raised), of_exit(-signal.SIGABRT, "", aborted(from_torch))]


def test_each_error_of_the_runtime_has_one_class(errors):
    assert sorted(f"{THE_PROGRAMS} {THE_NODES} {DOUBTFUL}".split()) == sorted(errors)


def test_all_but_the_programs_errors_are_retryable_and_stay_with_their_rank(errors):
    for name, (code, text) in errors.items():
        for fault in faults_for(code, text):
            # NCCL's own calls get an invalid argument where the NVSwitches need a reset.
            is_nccls = name == "InvalidValue" and "NCCL" in fault.summary
            assert fault.retryable == (is_nccls or name not in THE_PROGRAMS.split()), fault.summary
            assert fault.kind in (Kind.RAISED, Kind.KILLED) and (fault.advice or not fault.retryable), fault.summary


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("CUDA error: an error that a later release adds", "out of service"),
        ("CUDA error: CUDA driver version is insufficient for CUDA runtime version", "update the driver"),
        ("CUDA error: no kernel image is available for execution on the device", "no code for this host's GPU"),
        ("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm(handle)`", "out of service"),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR", "out of service"),
        ("CUDA unknown error - this may be due to an incorrectly set up environment", "out of service"),
        ("Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized", "out of service"),
        ("CUDA driver initialization failed, you might not have a CUDA gpu.", "nvidia-smi"),
        ("The NVIDIA driver on your system is too old (found version 12020).", "update the driver"),
        ("No CUDA GPUs are available", "nvidia-smi"),
        (nccl(*CUDA), "out of service"),
        (nccl(*CUDA, "Failed to bind NVLink SHARP (NVLS) Multicast memory : CUDA error 1 'invalid argument'."), "host"),
    ],
)
def test_errors_outside_the_list_are_retryable_if_a_node_can_cause_them(text, advice):
    fault = capture(RuntimeError(text))
    assert fault.retryable and advice in fault.advice


@pytest.mark.parametrize(
    "text",
    [
        "CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling `cublasGemmEx(handle)`",
        "Cannot re-initialize CUDA in forked subprocess.",
        "unknown error",
        "the data service is busy or unavailable",
    ],
)
def test_other_errors_are_not_retried(text):
    assert not capture(RuntimeError(text)).retryable


@pytest.mark.skipif(torch.cuda.is_available(), reason="This torch can use the machine's GPUs.")
@pytest.mark.parametrize("call", [torch.cuda.init, torch.cuda.CUDAGraph])
def test_the_real_errors_of_a_host_without_a_driver_are_retryable(call):
    with pytest.raises(RuntimeError) as raised:
        call()
    assert (fault := capture(raised.value)).retryable and "nvidia-smi" in fault.advice


@pytest.mark.parametrize(
    ("kind", "words"), [(OpError, "Collective ops is aborted by"), (RuntimeError, "Coordination service")]
)
def test_a_peer_of_tensorflow_or_jax_that_quotes_the_error_is_not_blamed(kind, words):
    quoted = kind(f"{words}: CUDA_ERROR_ECC_UNCORRECTABLE: uncorrectable ECC error encountered")
    assert capture(quoted).kind is Kind.COLLECTIVE

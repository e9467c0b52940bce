"""What the end of a rank's process says, when the rank has sent no result."""

import re
import signal
from dataclasses import replace

from .. import frameworks
from .faults import Fault, Kind, as_known, left, of_stop

_CRASH = "a crash in native code"
_HINTS = {
    "SIGKILL": "most often the kernel's answer to running out of memory; raise the limit or use a smaller batch",
    "SIGSEGV": _CRASH,
    "SIGILL": "native code built for another processor",
    "SIGFPE": _CRASH,
    "SIGABRT": "native code gave up",
    "SIGBUS": "often a full /dev/shm; raise shared_memory or use fewer DataLoader workers",
}
#: The start of a line in which C++ or torch's watchdog says why it aborts, up to the first word of the reason.
_REASON = re.compile(r"^(?: *what\(\): +|.*\] (?=Process group watchdog|Watchdog caught|\S+ watchdog got stuck))", re.M)
_LINES_SHOWN = 20


def of_exit(code: int, trace: str = "", last_lines: str = "") -> Fault:
    """A negative ``code`` is a signal. ``trace`` is faulthandler's, and ``last_lines`` are from standard error."""
    if code >= 0:
        return Fault(kind=Kind.KILLED, summary=left(code), exit_code=code or 1)
    try:
        name = signal.Signals(-code).name
    except ValueError:
        name = f"signal {-code}"
    if name == "SIGTERM":
        return of_stop()
    hint = f" ({_HINTS[name]})" if name in _HINTS else ""
    fault = Fault(kind=Kind.KILLED, summary=f"was killed by {name}{hint}", detail=trace.strip(), exit_code=128 - code)
    return _with_reason(fault, last_lines) if name == "SIGABRT" and last_lines else fault


def _with_reason(abort: Fault, last_lines: str) -> Fault:
    shown = "\n".join(last_lines.splitlines()[-_LINES_SHOWN:])
    abort = replace(abort, detail=f"Its last lines:\n{shown}\n{abort.detail}".strip())
    # Only the last reason counts. The rank may have printed an error earlier, and recovered from it.
    if not (starts := list(_REASON.finditer(last_lines))):
        return abort
    reason = last_lines[starts[-1].end() :]
    first_line = re.sub(r"^(\[[^]]*\] )+", "", reason.partition("\n")[0])
    abort = replace(abort, summary=f"was killed by SIGABRT: {first_line}")
    return as_known(abort, frameworks.recognise({"RuntimeError"}, reason))

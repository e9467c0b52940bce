"""Formats the status line, which sums up a job's progress in one line of plain text."""

from .figures import count, duration, figure, rate, step_number
from .history import WORK_METRIC, History, Snapshot

_METRICS_SHOWN = 4


def status_line(history: History) -> str:
    """Returns the job's status, such as ``step 120 | 35.2 steps/s | loss 0.4312``, free of control characters."""
    job = history.snapshot()
    if job.state == "starting":
        return "starting"
    if job.state == "joining":
        return f"joining {job.joined[0]}/{job.joined[1]} hosts"
    if job.state == "failing":
        return f"after a failure: {job.failures[-1].cause.expandtabs(1)[:200]}"
    parts = [] if job.state == "running" else [f"{job.state} after {duration(job.elapsed)}"]
    parts += _progress(job)
    if not parts:
        parts.append(f"running {count(len(job.hosts), 'rank')}")
    if job.restart:
        parts.append(count(job.restart, "restart"))
    return " | ".join(parts)


def _progress(job: Snapshot) -> list[str]:
    if job.leader.step is None:
        return []
    parts = [f"step {step_number(job.leader.step)}"]
    if per_step := job.leader.pace.per_step:
        parts.append(rate(per_step))
    metrics = [f"{name} {figure(curve.latest)}" for name, curve in job.metrics.items() if name != WORK_METRIC]
    return parts + metrics[:_METRICS_SHOWN]

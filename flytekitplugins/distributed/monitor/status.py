"""A job's state in one plain line, and the ways of writing figures that it shares with the deck."""

from .history import WORK_METRIC, History, Snapshot

_METRICS_SHOWN = 4


def status_line(history: History) -> str:
    """For example ``step 120 | 35.2 steps/s | loss 0.4312 | 1 restart``. It holds no control characters."""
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


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def figure(value: float, digits: int = 4) -> str:
    return f"{value:,.0f}" if 10**digits - 0.5 <= abs(value) < 1e9 else f"{value:.{digits}g}"


def step_number(step: float) -> str:
    return f"{step:,.0f}" if step == int(step) else figure(step, 6)


def rate(seconds_per_step: float) -> str:
    if seconds_per_step > 1:
        return f"{figure(seconds_per_step, 3)} s/step"
    return f"{figure(1 / seconds_per_step, 3)} steps/s"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    if seconds < 59.95:
        return f"{seconds:.3g} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest:02} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02} min"

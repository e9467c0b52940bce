"""A job's history as an HTML fragment that needs no script and nothing from the network."""

from collections import defaultdict
from collections.abc import Iterable
from html import escape

from .charts import curve_chart, rank_chart
from .figures import count, duration, figure, rate, step_number
from .history import MAX_METRICS, WORK_METRIC, History
from .series import Curve
from .snapshot import Failure, Snapshot
from .stragglers import StepTimes, step_times
from .style import STYLE
from .time_split import KEPT, split_time

#: Up to this many ranks each get a row and their lines unfolded; with more, only those that stand out do.
_FEW = 8


def render(history: History, task_name: str) -> str:
    job = history.snapshot()
    times = step_times(job)
    sections = (
        _heading(job, task_name),
        _cause(job),
        _warnings(job),
        _metrics(job),
        _time_split(job),
        _step_times(job, times),
        _events(job),
        _last_lines(job, times),
        _logs(job),
        _hosts(job, times),
    )
    return f'<style>{STYLE}</style><div class="fd">{"".join(sections)}</div>'


def _heading(job: Snapshot, task_name: str) -> str:
    per_step = job.leader.pace.per_step
    hosts = f"{job.joined[0]} of {job.joined[1]}" if job.state == "joining" else len(set(job.hosts))
    tiles = {
        "Hosts": hosts or "-",
        "Ranks": len(job.hosts) or "-",
        "Step": "-" if job.leader.step is None else step_number(job.leader.step),
        "Rate": rate(per_step) if per_step else "-",
        "Time": duration(job.elapsed),
        **({"Attempt": len(job.attempts)} if len(job.attempts) > 1 else {}),
        "Restarts": job.restart,
        "Checkpoints": job.checkpoint_count,
    }
    cells = "".join(f'<div><span class="note">{name}</span><b>{value}</b></div>' for name, value in tiles.items())
    state = f'<span class="state {job.state}">{job.state}</span>'
    return f'<h1>{escape(task_name)} {state}</h1><div class="tiles">{cells}</div>'


def _standing_failure(job: Snapshot) -> Failure | None:
    """The last failure, unless a restart has got past it."""
    return job.failures[-1] if job.failures and job.state in ("failing", "failed") else None


def _cause(job: Snapshot) -> str:
    failure = _standing_failure(job)
    return f'<div class="cause"><b>{escape(failure.cause)}</b>{_pre(failure.details)}</div>' if failure else ""


def _warnings(job: Snapshot) -> str:
    return "".join(f'<p class="warn"><b>Warning.</b> {escape(text)}</p>' for text in job.warnings)


def _metrics(job: Snapshot) -> str:
    if not job.metrics:
        return "<h2>Metrics</h2>" + _note("Call <code>ctx.report(step, loss=...)</code> in the task to draw curves.")
    figures = "".join(_figure(job, name, curve) for name, curve in job.metrics.items())
    legend = "By step. The line is the mean over the ranks; the band runs from the lowest value to the highest."
    if job.checkpoints:
        legend += " A green mark is a checkpoint."
    if job.failures:
        legend += " A red line is a failure."
    if job.metrics_dropped:
        legend += f" Only the first {MAX_METRICS} metrics are kept."
    return f'<h2>Metrics</h2><div class="curves">{figures}</div>{_note(legend)}'


def _figure(job: Snapshot, name: str, curve: Curve) -> str:
    body = ""
    if curve.points:
        failures = [failure.step for failure in job.failures if failure.step is not None]
        body = curve_chart(name, curve.points, [saved.step for saved in job.checkpoints], failures)
    if curve.first_not_finite:
        rank, step = curve.first_not_finite
        body += f'<p class="bad">NaN or infinite, first seen at step {step_number(step)} on rank {rank}</p>'
    caption = f"<figcaption><span>{escape(name)}</span><b>{figure(curve.latest)}</b></figcaption>"
    return f"<figure>{caption}{body}</figure>"


def _time_split(job: Snapshot) -> str:
    split = split_time(job.attempts)
    if not split.total:
        return ""
    rows = "".join(
        f'<tr><td class="fit">{name.capitalize()}</td>'
        f'<td><div class="bar{" kept" if name == KEPT else ""}" style="width:{seconds / split.total:.1%}"></div></td>'
        f'<td class="fit">{duration(seconds) if seconds else "-"}</td>'
        f'<td class="fit note">{seconds / split.total:.0%}</td></tr>'
        for name, seconds in split.seconds.items()
    )
    whole = f"{duration(split.total)} in {count(split.attempts, 'attempt')}."
    return f"<h2>Where the time went</h2><table>{rows}</table>{_note(whole)}"


def _logs(job: Snapshot) -> str:
    if not job.logs:
        return ""
    where = f"<code>{escape(job.logs)}</code> has a folder for each host, with its <code>ctx.log_dir</code>."
    return f"<h2>Logs</h2><p>{where} A rank's output is in <code>rank-N.log</code>.</p>"


def _step_times(job: Snapshot, times: StepTimes) -> str:
    if not times.seconds:
        return ""
    many = len(times.seconds) > _FEW
    rows = "".join(_time_row(job, times, rank) for rank in (times.stragglers[:_FEW] if many else times.seconds))
    found = f'<b class="warn">{count(len(times.stragglers), "straggler")}</b>' if times.stragglers else "No straggler"
    source = {
        "work": f"Each rank's own work, as it reported in <code>{WORK_METRIC}</code>.",
        "waits": "The job's step, less the time for which each rank waits for the last one in a collective.",
        "reports": "Time between reports. It includes waiting, and a collective makes all ranks wait for the slowest: "
        f"report <code>{WORK_METRIC}</code> to see which one that is.",
    }[times.source]
    return (
        f"<h2>Step time per rank</h2>{rank_chart(times) if many else ''}<table>{rows}</table>"
        f"{_note(f'{found} above {times.factor} times the median of {duration(times.median)}. {source}')}"
    )


def _time_row(job: Snapshot, times: StepTimes, rank: int) -> str:
    seconds, slow = times.seconds[rank], rank in times.stragglers
    share = 100 * seconds / max(times.seconds.values())
    mark = f' <b class="warn">straggler, {seconds / times.median:.1f}&times;</b>' if slow else ""
    return (
        f'<tr><td class="fit">{_place(job, rank)}</td>'
        f'<td><div class="bar{" slow" if slow else ""}" style="width:{share:.1f}%"></div></td>'
        f'<td class="fit">{duration(seconds)}{mark}</td></tr>'
    )


def _events(job: Snapshot) -> str:
    events = [
        (saved.at, f"Checkpoint at step {saved.step:,}", f"<code>{escape(saved.uri)}</code>")
        for saved in job.checkpoints
    ]
    for failure in job.failures:
        what = "The ranks failed"
        if failure.step is not None:
            what += f" after step {step_number(failure.step)}"
        if failure.restart < job.restart:
            what += "; restarted"
        told = escape(failure.cause)
        if failure.details and failure is not _standing_failure(job):
            told = _folded(told, _pre(failure.details))
        events.append((failure.at, f'<span class="bad">{what}</span>', told))
    if not events:
        return ""
    rows = [
        f'<tr><td class="fit note">{duration(at)}</td><td class="fit">{what}</td><td>{told}</td></tr>'
        for at, what, told in sorted(events, reverse=True)
    ]
    earlier = _folded(f"{len(rows) - _FEW} earlier", f"<table>{''.join(rows[_FEW:])}</table>") if rows[_FEW:] else ""
    return f"<h2>Restarts and checkpoints</h2><table>{''.join(rows[:_FEW])}</table>{earlier}"


def _hosts(job: Snapshot, times: StepTimes) -> str:
    if not job.hosts:
        return ""
    kinds = dict.fromkeys(times.stragglers, " slow") | dict.fromkeys(_blamed(job), " blamed")
    cards = []
    for host, ranks in _by_host(job, range(len(job.hosts))).items():
        chips = "".join(f'<span class="rank{kinds.get(r, "")}" title="{_reached(job, r)}">{r}</span>' for r in ranks)
        cards.append(f"<div>{escape(host)}<br>{chips}</div>")
    legend = _note("Orange is a straggler; red is the rank that caused the failure.") if kinds else ""
    return f'<h2>Hosts and ranks</h2><div class="hosts">{"".join(cards)}</div>{legend}'


def _last_lines(job: Snapshot, times: StepTimes) -> str:
    ranks = sorted(rank for rank, record in job.ranks.items() if record.lines)
    if not ranks:
        return ""
    notable = dict.fromkeys([*_blamed(job), *(ranks if len(ranks) <= _FEW else [*times.stragglers[:3], ranks[0]])])
    shown = _lines_of(job, [rank for rank in notable if rank in ranks])
    hosts = _by_host(job, [rank for rank in ranks if rank not in notable])
    rest = "".join(_folded(escape(host), _lines_of(job, its_ranks)) for host, its_ranks in hosts.items())
    return f"<h2>Last lines</h2>{shown}{_folded('The other ranks, by host', rest) if rest else ''}"


def _lines_of(job: Snapshot, ranks: Iterable[int]) -> str:
    texts = {rank: "\n".join(job.ranks[rank].lines) for rank in ranks}
    cards = "".join(
        f'<div>{_place(job, rank)} <span class="note">&middot; {_reached(job, rank)}</span>{_pre(text)}</div>'
        for rank, text in texts.items()
    )
    return f'<div class="lines">{cards}</div>'


def _blamed(job: Snapshot) -> list[int]:
    failure = _standing_failure(job)
    return [failure.rank] if failure and failure.rank is not None else []


def _by_host(job: Snapshot, ranks: Iterable[int]) -> dict[str, list[int]]:
    groups = defaultdict(list)
    for rank in ranks:
        groups[_host(job, rank)].append(rank)
    return groups


def _host(job: Snapshot, rank: int) -> str:
    # A rank can print before all are up, and an elastic job can shrink.
    return job.hosts[rank] if rank < len(job.hosts) else "an unknown host"


def _place(job: Snapshot, rank: int) -> str:
    return f'<b>rank {rank}</b> <span class="note">on {escape(_host(job, rank))}</span>'


def _reached(job: Snapshot, rank: int) -> str:
    step = job.ranks[rank].step if rank in job.ranks else None
    return "no report" if step is None else f"step {step_number(step)}"


def _note(html: str) -> str:
    return f'<p class="note">{html}</p>'


def _pre(text: str) -> str:
    return f"<pre>{escape(text)}</pre>" if text else ""


def _folded(summary: str, html: str) -> str:
    return f"<details><summary>{summary}</summary>{html}</details>"

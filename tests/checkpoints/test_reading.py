"""``load_state()`` and ``list_checkpoints()`` at the top of the package, which any process may call."""

import shutil
from pathlib import Path

import pytest
import torch
from flytekit import FlyteDirectory, task
from torch import nn

from flytekitplugins.distributed import Distributed, DistributedError, Keep, get_context, list_checkpoints, load_state
from flytekitplugins.distributed.testing import fake_context
from tests.checkpoints.state_cases import mesh, on_ranks, snapshot
from tests.rigs.commands import python
from tests.rigs.quick_ranks import use_quick_ranks


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2))


def sharded(seed):
    from torch.distributed.fsdp import fully_shard

    get_context().init_process_group()
    return fully_shard(network(seed), mesh=mesh())


@task(task_config=Distributed(nnodes=2, keep_checkpoints=Keep(last=3)))
def train() -> FlyteDirectory:
    ctx, model = get_context(), sharded(1)
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "seen": 0, "own": ctx.rank}
    for step in ctx.steps(3, state, save_every=2):
        state["seen"] = 10 * step
        ctx.report(loss=1 / step)
    return FlyteDirectory(ctx.load_checkpoint().export())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A checkpoint_dir, and the export of its last checkpoint."""
    with pytest.MonkeyPatch.context() as patch:
        use_quick_ranks(patch)
        root = tmp_path_factory.mktemp("run [a]")
        return root, train.with_config(checkpoint_dir=root)()


def stamps(*folders):
    return {file: (file.stat().st_mtime_ns, file.stat().st_size) for each in folders for file in Path(each).rglob("*")}


def test_a_plain_process_loads_a_sharded_model_from_any_kind_of_source_and_changes_nothing_else(run):
    root, export = run
    before, (first, last) = stamps(root, export), list_checkpoints(root)
    assert [(each.step, each.metrics) for each in (first, last)] == [(2, {"loss": 1 / 2}), (3, {"loss": 1 / 3})]
    assert (first.path / "state.json").exists() and not first.path.is_relative_to(root)
    sources = [first, first.uri, f"file://{first.uri}/", Path(first.uri).parent, export, Path(export), first.path]
    for source in sources:
        state, generator = {"model": network(2), "seen": 0}, torch.get_rng_state()
        step = load_state(state, source)
        assert torch.equal(generator, torch.get_rng_state())
        assert (step, state["seen"]) == ((3, 30) if source is export or source == Path(export) else (2, 20))
        assert snapshot(state["model"]) == snapshot(network(1))
    assert stamps(root, export) == before


def starts_from(source: str) -> list[bool]:
    model, state = sharded(2), {"own": None}
    assert load_state({"model": model}, source) == 3
    if get_context().world_size == 2:
        assert load_state(state, source) == 3 and state == {"own": get_context().rank}
    whole = [each.full_tensor() for each in model.parameters()]
    return [all(map(torch.equal, whole, network(1).parameters())) and get_context().load_checkpoint() is None]


@pytest.mark.parametrize("ranks", [1, 2, pytest.param(3, marks=pytest.mark.slow)])
def test_ranks_start_from_another_runs_weights(run, ranks):
    assert on_ranks(ranks, starts_from, source=run[1].path) == [True] * ranks


WRAPPERS = [lambda model: model, nn.DataParallel, torch.compile]


@pytest.mark.parametrize("saved_as", WRAPPERS)
def test_the_wrappers_do_not_matter(saved_as):
    with fake_context() as ctx:
        ctx.save_state(1, {"model": saved_as(network(1))})
        for wrap in WRAPPERS:
            load_state({"model": wrap(model := network(2))}, ctx.load_checkpoint())
            assert snapshot(model) == snapshot(network(1))


def test_what_does_not_fit_is_refused_or_with_strict_off_named(run, capfd):
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 9))
    before = snapshot(model)
    for state, message in [
        ({"model": model}, r"model\.2\.weight has the shape \[9, 6\], and \[2, 6\] in the checkpoint"),
        ({"model": model[:2]}, r"it has model\.2\.bias.*which the model lacks"),
        ({"net": model}, "it has no module 'net'"),
        ({"own": 0}, "own differed between the ranks"),
    ]:
        with pytest.raises(DistributedError, match=message):
            load_state(state, run[1])
    assert snapshot(model) == before
    assert load_state({"model": model}, run[1], strict=False) == 3
    assert torch.equal(model[0].weight, network(1)[0].weight) and "restored in part" in capfd.readouterr().err


def test_a_source_that_is_no_checkpoint_is_refused(run, tmp_path):
    (tmp_path / "model.pt").touch()
    unfinished = shutil.copytree(folder := Path(list_checkpoints(run[0])[0].uri).parent, tmp_path / folder.name)
    (unfinished / "manifest.json").unlink()
    for source in (run[0], tmp_path, tmp_path / "absent", tmp_path / "model.pt", unfinished / "files"):
        with pytest.raises(DistributedError, match=r"no complete checkpoint .* list_checkpoints\(FOLDER\)\[-1\]"):
            load_state({"seen": 0}, source)
    for source in (None, 3, list_checkpoints(run[0])):
        with pytest.raises(TypeError, match="source is a Checkpoint"):
            load_state({"seen": 0}, source)
    for function in (list_checkpoints, lambda source: load_state({"seen": 0}, source)):
        with pytest.raises(ValueError, match="is no valid URI"):
            function("s3:/bucket/run")
    with fake_context() as ctx:
        with ctx.save_checkpoint(1) as files:
            (files / "model.pt").touch()
        with pytest.raises(DistributedError, match=r"was not saved by save_state\(\)"):
            load_state({"seen": 0}, ctx.load_checkpoint())
    assert list_checkpoints(tmp_path / "absent") == []
    with pytest.raises(DistributedError, match=r"export\(\) is for a job's own"):
        list_checkpoints(run[0])[0].export()


@pytest.mark.parametrize("harm", ["a wrong byte", "a lost shard", "a lost rank's file"])
@pytest.mark.parametrize("is_export", [False, True])
def test_damage_is_named_and_nothing_is_marked(run, tmp_path, harm, is_export, capfd):
    source = shutil.copytree(run[1] if is_export else run[0], tmp_path / "copy")
    source = source if is_export else Path(list_checkpoints(source)[-1].uri)
    name = "rank-0.pt" if "rank" in harm else "__1_0.distcp"
    data = (source / name).read_bytes()
    (source / name).unlink()
    if harm == "a wrong byte":
        (source / name).write_bytes(data.replace(network(1)[0].weight[3:].detach().numpy().tobytes(), bytes(48)))
    manifests = {file: file.read_bytes() for file in tmp_path.rglob("manifest.json")}
    with pytest.raises(DistributedError, match="is damaged") as caught:
        load_state({"model": network(2)}, source)
    assert name in f"{caught.value} {capfd.readouterr().err}"
    assert manifests == {file: file.read_bytes() for file in manifests}


def test_a_checkpoint_of_the_first_format_loads(tmp_path):
    [sample] = list_checkpoints(Path(__file__).with_name("format-1-of-two-ranks"))
    # An export of that release has only the files, which do not give the step.
    for source, step in ((sample, 2), (shutil.copytree(sample.uri, tmp_path / "export"), None)):
        assert load_state(state := {"epoch": None}, source) == step
        assert isinstance(state["epoch"], torch.Tensor)


@pytest.mark.slow
def test_a_process_with_no_flyte_reads_a_bucket_and_leaves_no_download_behind(bucket, tmp_path):
    export = train.with_config(checkpoint_dir=(root := f"{bucket.prefix}/run"))()
    for file in Path(export).iterdir():
        bucket.write(f"{bucket.prefix}/export/{file.name}", file.read_bytes())
    source = f"""
        import sys
        from flytekitplugins.distributed import list_checkpoints, load_state

        for source in [*list_checkpoints({root!r}), "{bucket.prefix}/export"]:
            print(load_state(state := {{"seen": 0}}, source), state)
        print(list_checkpoints({root!r})[0].path, "flytekit" in sys.modules)
    """
    *loads, last = python(tmp_path / "notebook.py", source).splitlines()[-4:]
    assert loads == ["2 {'seen': 20}", "3 {'seen': 30}", "3 {'seen': 30}"]
    assert last.endswith(" False") and not Path(last.split()[0]).exists()

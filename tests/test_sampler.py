"""``ctx.batch_sampler()`` gives each step the same samples at any world size, and each sample once in an epoch."""

import itertools
import os
import random
import tracemalloc
from collections import Counter

import numpy
import pytest
import torch
from scipy import stats
from torch.utils.data import DataLoader

from flytekitplugins.distributed import ClusterError, DistributedTrainingContext

FIRST_SEED = int(os.environ.get("SOAK_SEED", 0))


def sampler(size, global_batch, rank=0, world_size=1, **options):
    ctx = DistributedTrainingContext("a", ["a"], rank=rank, world_size=world_size)
    return ctx.batch_sampler(size, global_batch, **options)


def steps(size, global_batch, world_size, first, last, **options):
    """For each step, the ranks' parts."""
    samplers = [sampler(size, global_batch, rank, world_size, **options) for rank in range(world_size)]
    for each in samplers:
        each.start_at(first, last)
    return list(zip(*samplers, strict=True))


def together(parts):
    return sorted(itertools.chain(*parts))


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + 5))
def test_random_samplers_keep_every_promise(seed):
    draw = random.Random(seed)
    for _ in range(30):
        size = draw.choice([draw.randint(1, 12), draw.randint(1, 300), draw.randint(1, 40) ** 2, 2**13 + 1])
        options = {"shuffle": draw.random() < 0.8, "seed": draw.getrandbits(40), "drop_last": draw.random() < 0.5}
        batch = draw.randint(max(1, size // 40), size if options["drop_last"] else size + 3)
        smallest = batch if options["drop_last"] else size % batch or batch
        world_size, per_epoch = draw.randint(1, min(smallest, 7)), len(sampler(size, batch, **options))
        case = size, batch, world_size, options

        shared, alone = (steps(size, batch, ranks, 1, 3 * per_epoch, **options) for ranks in (world_size, 1))
        assert list(map(together, shared)) == list(map(together, alone)), case
        assert all(map(all, shared)), case
        assert all(max(map(len, parts)) - min(map(len, parts)) <= 1 for parts in shared), case
        for start in range(0, 3 * per_epoch, per_epoch):
            seen = together(map(together, shared[start : start + per_epoch]))
            assert len(seen) == len(set(seen)) == size - options["drop_last"] * (size % batch), case
            assert 0 <= seen[0] <= seen[-1] < size, case
        first = draw.randint(1, 3 * per_epoch)
        assert steps(size, batch, world_size, first, 3 * per_epoch, **options) == shared[first - 1 :], case


def test_the_order_is_the_one_that_stored_checkpoints_rely_on():
    assert steps(10, 5, 1, 1, 4) == [([9, 4, 7, 3, 8],), ([1, 0, 2, 6, 5],), ([8, 2, 1, 5, 6],), ([9, 3, 4, 7, 0],)]
    assert steps(10**9, 4, 2, 10**9, 10**9, seed=7) == [([337642538, 858279136], [720630137, 992766861])]
    assert steps(5, 2, 1, 1, 4, shuffle=False, drop_last=False) == [([0, 1],), ([2, 3],), ([4],), ([0, 1],)]


@pytest.mark.parametrize("size", [2, 3, 4, 5, 6])
def test_every_order_of_a_small_dataset_is_about_as_likely(size):
    orders = Counter(tuple(part) for (part,) in steps(size, size, 1, 1, 15_000))
    assert len(orders) == len(list(itertools.permutations(range(size))))
    assert stats.chisquare(list(orders.values())).pvalue > 1e-4


def test_a_large_order_follows_neither_the_places_nor_another_epoch_or_seed():
    size = 50_000
    (first,), (second,) = steps(size, size, 1, 1, 2)
    [(other,)] = steps(size, size, 1, 1, 1, seed=1)
    correlations = numpy.corrcoef([range(size), first, numpy.roll(first, 1), second, other]) - numpy.eye(5)
    assert abs(correlations).max() < 0.02


def test_each_pass_is_the_next_epoch_also_in_a_loader_with_workers():
    expected = [part for (part,) in steps(7, 3, 1, 1, 6)]
    for workers in (0, 1):
        loader = DataLoader(range(7), batch_sampler=sampler(7, 3), num_workers=workers)
        assert len(loader) == 2 and [batch.tolist() for _ in range(2) for batch in loader] == expected[:4]
        loader.batch_sampler.start_at(4)
        assert [[batch.tolist() for batch in loader] for _ in range(2)] == [expected[3:4], expected[4:]]


class Noise:
    def __getitem__(self, index):
        return torch.tensor([random.random(), numpy.random.rand(), torch.rand(())])


def test_a_workers_random_numbers_follow_from_the_step_and_the_rank():
    def drawn(first, workers, rank=0):
        (batches := sampler(4, 2, rank, 2)).start_at(first, 4)
        return torch.cat(list(DataLoader(Noise(), batch_sampler=batches, num_workers=workers)))

    assert torch.equal((whole := drawn(1, 2))[1:], drawn(2, 1))
    assert len(torch.cat([whole, drawn(1, 1, rank=1)]).unique()) == 2 * 4 * 3


def test_a_hundred_million_samples_need_no_table():
    tracemalloc.start()
    try:
        [parts] = steps(10**8, 256, 8, 10**7, 10**7)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(set(together(parts))) == 256 and max(together(parts)) > 10**7 and peak < 2**20


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((100, 3, 0, 4), {}, "global_batch=3 is the number .* 4 ranks, so some would get none. Raise it to at least 4"),
        ((10, 4, 0, 3), {"drop_last": False}, r"last batch has 2 sample\(s\), and the job can have 3 ranks"),
        ((3, 4), {}, "3 samples does not fill one global batch of 4"),
        ((0, 4), {}, "size must be a whole number from 1"),
        (([1, 2], 1), {}, r"size must be a whole number .* got \[1, 2\]"),
        ((2**63, 1), {}, "size must be a whole number from 1 to"),
        ((10, 2.0), {}, "global_batch must be a whole number"),
        ((10, True), {}, "global_batch must be a whole number"),
        ((10, 2), {"seed": -1}, "seed must be a whole number from 0"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        sampler(*arguments, **options)


def test_it_takes_numpys_integers_and_needs_a_rank():
    assert list(sampler(numpy.int64(6), torch.tensor(3), seed=numpy.uint8(1))) == list(sampler(6, 3, seed=1))
    with pytest.raises(ClusterError, match="needs a rank's context"):
        DistributedTrainingContext("a", [], platform="slurm").batch_sampler(4, 2)

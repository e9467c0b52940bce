from functools import partial

import pytest

from tests.integrations.huggingface_setups import draw, train
from tests.integrations.mishaps import SEEDS, assert_resumes_exactly

# Accelerate imports DeepSpeed wherever that is installed.
PRELOAD = ["transformers.trainer", "deepspeed"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_set_up_resumes_exactly(seed, tmp_path):
    print(setup := draw(seed))
    assert_resumes_exactly(partial(train, setup), tmp_path, seed, setup["ranks"])

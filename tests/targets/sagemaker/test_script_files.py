"""The two files that a script shares with SageMaker: its hyperparameters and its failure."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flytekitplugins.distributed.clusters import accelerators
from flytekitplugins.distributed.placement import Placement
from flytekitplugins.distributed.targets.sagemaker.container.failure import write_failure
from flytekitplugins.distributed.targets.sagemaker.container.toolkit_variables import (
    decode_hyperparameters,
    toolkit_variables,
)
from tests.rigs.stand_in_torch import on_a_host

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)


def test_quoted_and_bare_hyperparameters_read_the_same():
    assert decode_hyperparameters('{"k":"v"}') == decode_hyperparameters(r'{"k":"\"v\""}') == {"k": "v"}


@pytest.mark.parametrize(
    "text", ["two words", 'it\'s "so"', "a\nb", "", "False", "1.10", "1e-3", "007", " 1", "[" * 9999]
)
def test_bare_text_is_kept_exactly(text):
    assert decode_hyperparameters(json.dumps({"k": text})) == {"k": text}


@settings(derandomize=True, deadline=None, database=None)
@given(values)
def test_what_the_sdk_quotes_comes_back_exactly(value):
    assert repr(decode_hyperparameters(json.dumps({"k": json.dumps(value)}))["k"]) == repr(value)


@pytest.mark.parametrize("text", ["", "{", "[1]", "null"])
def test_anything_but_an_object_is_refused(text):
    with pytest.raises(ValueError, match="The hyperparameters"):
        decode_hyperparameters(text)


def test_the_first_reason_is_kept(tmp_path):
    env, file = {"SAGEMAKER_BASE_DIR": str(tmp_path)}, tmp_path / "output/failure"
    for reason in ("", "café \udcff", "later"):
        write_failure(reason, env)
    assert file.read_text(encoding="utf-8") == "café \\udcff"


def test_a_file_that_cannot_be_written_does_not_replace_the_failure(tmp_path, capsys):
    (tmp_path / "output").touch()
    write_failure("cause", {"SAGEMAKER_BASE_DIR": str(tmp_path)})
    assert f"Could not write {tmp_path}/output/failure" in capsys.readouterr().err


@pytest.mark.parametrize(("listed", "expected"), [(4, "4"), (None, "8")])
def test_an_instance_whose_nvidia_smi_fails_has_the_gpus_of_its_device_files(listed, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(accelerators, "count_device_files", lambda: 8)
    place = Placement(platform="sagemaker", role="host", current_host="algo-1", hosts=("algo-1",))
    env = {**on_a_host(tmp_path, listed), "SAGEMAKER_BASE_DIR": str(tmp_path)}
    assert toolkit_variables(place, env)["SM_NUM_GPUS"] == expected

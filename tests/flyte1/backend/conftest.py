from pathlib import Path

import pytest

from tests.rigs import executions

ENDINGS = Path(__file__).with_name("tasks") / "endings.py"


@pytest.fixture(scope="session")
def real_backend(pytestconfig):
    from tests.rigs import real_flyte

    given = [pytestconfig.getoption(f"--flyte-{name}") for name in ("project", "domain", "image")]
    if not all(given):
        pytest.exit("Say where to run: make test-cluster PROJECT=... DOMAIN=... IMAGE=...", returncode=2)
    return real_flyte.Backend(ENDINGS, *given, *map(pytestconfig.getoption, ["--namespace", "--pod-logs"]))


@pytest.fixture
def backend(request):
    """A real Flyte if the command line names a project, and otherwise the rig."""
    if request.config.getoption("--flyte-project") is None:
        yield executions.Backend(request.getfixturevalue("cluster"), ENDINGS)
    else:
        yield (real := request.getfixturevalue("real_backend"))
        real.clean_up()

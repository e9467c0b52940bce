from tests.rigs.job_results import verdicts  # noqa: F401

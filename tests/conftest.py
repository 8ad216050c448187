import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# The developer's own settings must not reach the tests; the cache is shared on purpose.
for name in list(os.environ):
    if name.startswith("TMS_WHEELKIT_") and name != "TMS_WHEELKIT_CACHE_DIR":
        del os.environ[name]
# Nor may a test reach the developer's Docker daemon.
os.environ["DOCKER_HOST"] = f"unix://{Path(__file__).with_name('no-daemon.sock')}"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("CI") and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"a skipped test fails in CI: {report.longrepr}"
    return report

"""Makes pytest tell of each failure at once. Its own account comes last, and is lost if a later test hangs."""

import os

import pytest

from bench.gpu.findings import record_failed_test


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.failed and "PYTEST_XDIST_WORKER" not in os.environ:  # the main process gets every worker's reports
        record_failed_test(report.nodeid)
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n{report.capstderr}", flush=True)

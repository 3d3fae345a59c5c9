"""Fixtures and process-wide settings for every test."""

import gc
import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from fieldcast.cli.main import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Ignore a false Hypothesis warning: its `gc.get_referrers` check does not see frozen objects."""
    config.addinivalue_line("filterwarnings", "ignore:It looks like `register_random` was passed")


def pytest_unconfigure():
    """Unfreeze the heap. Frozen reference cycles are never collected, which triton reports as a leak at exit."""
    gc.unfreeze()


@pytest.fixture(scope="session", autouse=True)
def _enable_keyboard_interrupt():
    """Install Python's SIGINT handler, which it omits if SIGINT is ignored at startup, as in a background job.

    A child process inherits an ignored signal but resets a handled one, so this also applies to subprocesses.
    """
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.fixture(scope="module", autouse=True)
def _freeze_heap():
    """Exclude about a million library and test objects from every full garbage collection."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def real_data():
    directory = os.environ.get("FIELDCAST_TEST_DATA")
    if not directory:
        pytest.skip("FIELDCAST_TEST_DATA is not set")
    return Path(directory)


@pytest.fixture
def command_line(monkeypatch, capsys):
    """A function that runs a CLI command, asserts its exit status, and returns the captured output."""

    def run_command(command, status=0):
        monkeypatch.setattr(sys, "argv", ["fieldcast", *command.split()])
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = capsys.readouterr()
        assert exit_info.value.code == status, output.err
        return output

    return run_command

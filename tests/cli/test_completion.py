"""Tests of tab completion, using the installed completion script in a real bash."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")

COMPLETION_SCRIPT = """
source ~/.bashrc
COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
read -r _ _ _ _ function _ < <(complete -p fieldcast)
$function fieldcast
printf '%s\\n' "${COMPREPLY[@]}"
"""


@pytest.fixture(scope="module")
def bash(tmp_path_factory):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    base_environment = os.environ | {"HOME": str(tmp_path_factory.mktemp("home")), "PATH": path}

    def run_script(script, *words, **environment):
        command = ["bash", "-c", script, "bash", *words]
        return subprocess.run(command, env=base_environment | environment, capture_output=True, text=True, check=True)

    run_script("fieldcast --install-completion; exit $?")  # `exit` keeps bash as the parent, so that it is detected
    return run_script


EXPECTED_COMPLETIONS = {
    "fieldcast fi": {"fill", "fit"},
    "fieldcast fit data.nc --hor": {"--horizon"},
    "fieldcast fit data.nc --model predrnn": {"predrnn", "predrnn++", "predrnn-v2"},
    "fieldcast compare data.nc --models linear,msl": {"linear,mslkstnet"},
    "fieldcast models gstarima-": {"gstarima-cnn", "gstarima-mlp"},
    "fieldcast fit data": set(),  # bash then falls back to file names
}


@pytest.mark.parametrize("line", EXPECTED_COMPLETIONS)
def test_completion_lists_expected_candidates(bash, line):
    assert set(bash(COMPLETION_SCRIPT, *line.split()).stdout.split()) == EXPECTED_COMPLETIONS[line]


def test_completion_imports_no_numerical_library(bash):
    timings = bash(COMPLETION_SCRIPT, "fieldcast", "fit", "--model", "", PYTHONPROFILEIMPORTTIME="1").stderr
    imported = {line.split("|")[-1].strip() for line in timings.splitlines()}
    assert "fieldcast.cli.main" in imported
    assert not imported & {"numpy", "pandas", "xarray", "torch"}

"""Run fingerprints, and the file from which runs resume."""

import json
import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from pydantic import BaseModel
from sklearn.linear_model import Ridge

from fieldcast.core.errors import FileError, OptionError
from fieldcast.runtime.fingerprint import RunFingerprint, format_stable_text
from fieldcast.runtime.run_store import RunStore


class Counter(BaseModel):
    count: int


def open_store(path, **values):
    return RunStore(path, "study", Counter, RunFingerprint.from_values(values))


def test_stable_text_is_equal_across_processes():
    script = (
        "from fieldcast.runtime.fingerprint import format_stable_text\n"
        "print(format_stable_text([object(), lambda: 0, set('abcdef')]))"
    )
    outputs = {
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    }
    assert len(outputs) == 1


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (partial(round, ndigits=1), partial(round, ndigits=2)),
        (np.sin, np.cos),
        (Ridge(alpha=2), Ridge(alpha=3)),
        (np.eye(100), np.diag([1.0] * 50 + [2.0] + [1.0] * 49)),
        (np.zeros((2, 3)), np.zeros((3, 2))),
        (Counter(count=1), Counter(count=2)),
        ("1", 1),
    ],
)
def test_stable_text_distinguishes_values(first, second):
    assert format_stable_text(first) != format_stable_text(second)


def test_store_resumes_only_with_same_fingerprint(tmp_path):
    store = open_store(tmp_path / "run.json", seed=0, width=8)
    assert store.load() is None
    store.save(Counter(count=3))
    assert open_store(tmp_path / "run.json", width=np.int64(8), seed=0).load() == Counter(count=3)
    with pytest.raises(OptionError, match="seed was 0 and is now 1, width was 8 and is now not set"):
        open_store(tmp_path / "run.json", seed=1).load()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps({"format": 1, "run": {}}), "another version of fieldcast"),
        (json.dumps({"format": 2, "fingerprint": {}, "state": {"count": "many"}}), "not a fieldcast study"),
        ("[]", "not a fieldcast study"),
        ('{"format": 2, "finger', "is damaged"),
        ("", "is damaged"),
    ],
)
def test_store_rejects_file_that_it_cannot_parse(content, message, tmp_path):
    (tmp_path / "run.json").write_text(content)
    with pytest.raises(FileError, match=message):
        open_store(tmp_path / "run.json")
    assert (tmp_path / "run.json").read_text() == content


def test_store_does_not_overwrite_concurrent_run(tmp_path):
    first, second = open_store(tmp_path / "run.json"), open_store(tmp_path / "run.json")
    first.save(Counter(count=1))
    with pytest.raises(FileError, match="changed by another run"):
        second.save(Counter(count=2))
    assert open_store(tmp_path / "run.json").load() == Counter(count=1)

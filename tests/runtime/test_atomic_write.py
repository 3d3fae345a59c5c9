"""Atomic writes when several processes write to one path, as a script under torchrun does."""

import threading
from concurrent.futures import ThreadPoolExecutor

from fieldcast.runtime.atomic_write import DirectoryFormat, write_atomically

STORE_FORMAT = DirectoryFormat("store", lambda path: (path / "marker").exists())


def test_write_ignores_process_rank(tmp_path, monkeypatch):
    for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    with write_atomically(tmp_path / "file") as temporary_path:
        temporary_path.write_text("content")
    assert (tmp_path / "file").read_text() == "content"


def test_concurrent_directory_writes_leave_one_complete_directory(tmp_path):
    writer_count = 8
    barrier = threading.Barrier(writer_count, timeout=60)

    def write_repeatedly(writer_index):
        try:
            for _ in range(20):
                with write_atomically(tmp_path / "store", STORE_FORMAT) as temporary_path:
                    temporary_path.mkdir()
                    for name in ("marker", "values"):
                        (temporary_path / name).write_text(str(writer_index))
                    barrier.wait()
        except threading.BrokenBarrierError:
            pass  # the writer that failed reports its own exception
        except Exception:
            barrier.abort()
            raise

    with ThreadPoolExecutor(writer_count) as pool:
        list(pool.map(write_repeatedly, range(writer_count)))
    assert [path.name for path in tmp_path.iterdir()] == ["store"]
    assert (tmp_path / "store/marker").read_text() == (tmp_path / "store/values").read_text()

"""Reading a long CSV with fieldcast, against pandas alone: python benchmarks/read_table.py [ROWS ...]"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from timing import measure_seconds

import fieldcast as fc

STATIONS = 500


def write_table(path: Path, rows: int) -> None:
    """Write a long CSV of two hourly variables, with 2% of one missing."""
    random = np.random.default_rng(0)
    steps, stations = np.divmod(np.arange(rows), STATIONS)
    times = pd.date_range("2000-01-01", periods=steps[-1] + 1, freq="h").strftime("%Y-%m-%d %H:%M")
    columns = {
        "time": pa.array(times).take(steps),
        "station": pa.array([f"S{number:04}" for number in range(STATIONS)]).take(stations),
        "temperature": random.normal(12, 8, rows).round(2),
        "rain": pa.array(random.exponential(1, rows).round(1), mask=random.random(rows) < 0.02),
    }
    pyarrow.csv.write_csv(pa.table(columns), path, pyarrow.csv.WriteOptions(quoting_style="none"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=[500_000, 5_000_000])
    parser.add_argument("--repeats", type=int, default=3, help="the fastest of these is reported")
    arguments = parser.parse_args()
    print(f"{'rows':>12} {'pandas, s':>10} {'fieldcast, s':>13} {'ratio':>6} {'ns a row':>9}")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "long.csv")
        for rows in arguments.rows:
            write_table(path, rows)
            readers = partial(pd.read_csv, path, parse_dates=["time"]), partial(fc.read, path)
            pandas_seconds, fieldcast_seconds = np.min(
                [[measure_seconds(read) for read in readers] for _ in range(arguments.repeats)], axis=0
            )
            print(
                f"{rows:12,} {pandas_seconds:10.2f} {fieldcast_seconds:13.2f} "
                f"{fieldcast_seconds / pandas_seconds:6.2f} {fieldcast_seconds / rows * 1e9:9.0f}"
            )


if __name__ == "__main__":
    main()

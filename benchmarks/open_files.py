"""Time opening a directory of one-step NetCDF files and reading their values, against `xarray.open_mfdataset`.

python benchmarks/open_files.py 1000 10000
"""

import sys
import tempfile
from pathlib import Path

import netCDF4
import numpy as np
import xarray as xr
from timing import measure_seconds

import fieldcast as fc

SHAPE = (32, 64)


def write_files(directory: Path, count: int) -> None:
    values = np.random.default_rng(0).normal(280, 5, SHAPE)
    for step in range(count):
        with netCDF4.Dataset(directory / f"{step:06}.nc", "w") as file:
            for name, labels in {"time": [step], "lat": range(SHAPE[0]), "lon": range(SHAPE[1])}.items():
                file.createDimension(name, len(labels))
                file.createVariable(name, "f8", (name,))[:] = labels
            file["time"].units = "hours since 2020-01-01"
            file.createVariable("t2m", "f4", ("time", "lat", "lon"))[0] = values + step


def measure_opener(opener, pattern: str) -> tuple[float, float, xr.Dataset]:
    opened = []
    open_seconds = measure_seconds(lambda: opened.append(opener(pattern)))
    with opened[0] as data:
        return open_seconds, measure_seconds(data.load), data


def main(counts: list[int]) -> None:
    print("| files | fc.read | open_mfdataset | ratio | values, fieldcast | values, xarray |\n" + "|---" * 6 + "|")
    for index, count in enumerate([20, *counts]):
        with tempfile.TemporaryDirectory() as directory:
            write_files(Path(directory), count)
            open_seconds, load_seconds, data = measure_opener(fc.read, f"{directory}/*.nc")
            xarray_open_seconds, xarray_load_seconds, expected = measure_opener(xr.open_mfdataset, f"{directory}/*.nc")
        xr.testing.assert_equal(data, expected)
        if index:  # the first iteration is a warm-up that includes the imports
            opening = f"{open_seconds:.2f} s | {xarray_open_seconds:.2f} s | {open_seconds / xarray_open_seconds:.2f}"
            print(f"| {count:,} | {opening} | {load_seconds:.2f} s | {xarray_load_seconds:.2f} s |")


if __name__ == "__main__":
    main([int(count) for count in sys.argv[1:]] or [1000, 10000])

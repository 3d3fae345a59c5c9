"""Time GSTAR(1;1) and GSTARMA(1,1;1) through `fit`, against a least-squares loop over the locations."""

import argparse
import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr
from scipy.sparse import csr_array, eye_array, kron
from timing import measure_seconds

import fieldcast as fc

SIZES = ["16x1000", "32x8760", "64x8760", "128x2190", "128x8760"]


def build_rook_weights(side: int) -> csr_array:
    line = eye_array(side, k=1) + eye_array(side, k=-1)
    adjacency = csr_array(kron(line, eye_array(side)) + kron(eye_array(side), line))
    return csr_array(adjacency / adjacency.sum(axis=1)[:, None])


def simulate_gstarma(side: int, steps: int, weights: csr_array) -> xr.Dataset:
    random = np.random.default_rng(0)
    coefficients = np.array([[0.4], [0.3], [0.3], [0.2]]) + random.uniform(-0.1, 0.1, (4, side**2))
    ar_self, ar_neighbor, ma_self, ma_neighbor = coefficients
    values = random.standard_normal((steps, side**2), np.float32)
    error = values[0].copy()
    for step in range(1, steps):
        conditional_mean = ar_self * values[step - 1] + ar_neighbor * (weights @ values[step - 1])
        conditional_mean = conditional_mean + ma_self * error + ma_neighbor * (weights @ error)
        error = values[step].copy()
        values[step] += conditional_mean
    times = pd.date_range("2020-01-01", periods=steps, freq="h")
    return xr.Dataset({"z": (("time", "y", "x"), values.reshape(steps, side, side))}, {"time": times})


def fit_with_lstsq_loop(data: xr.Dataset, weights: csr_array) -> list[np.ndarray]:
    """Fit each location by least squares. The series are made contiguous, which is the fastest form of this loop."""
    series = np.ascontiguousarray(data["z"].values.reshape(data.sizes["time"], -1).T)
    lagged = weights.astype(np.float32) @ series
    return [np.linalg.lstsq(np.stack([z[:-1], w[:-1]]).T, z[1:])[0] for z, w in zip(series, lagged, strict=True)]


def measure_fit_times(side: int, steps: int) -> dict[str, float]:
    weights = build_rook_weights(side)
    data = simulate_gstarma(side, steps, weights)
    row = {"lstsq loop, s": min(measure_seconds(partial(fit_with_lstsq_loop, data, weights)) for _ in range(2))}
    for model, order in {"gstar": (1, 0, 0), "gstarima": (1, 0, 1)}.items():
        fit = partial(fc.fit, data, model, order=order, climatology=False, calibration=False)
        tracemalloc.start()
        fit()
        row[f"{model}, peak / data"] = tracemalloc.get_traced_memory()[1] / data["z"].nbytes
        tracemalloc.stop()
        row[f"{model}, s"] = min(measure_seconds(fit) for _ in range(2))
        row[f"{model} with calibration, s"] = measure_seconds(partial(fit, calibration=True))
    return row | {
        "loop / gstar": row["lstsq loop, s"] / row["gstar, s"],
        "gstarima / gstar": row["gstarima, s"] / row["gstar, s"],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=SIZES, help="SIDExSTEPS")
    measure_fit_times(8, 100)  # loads the libraries
    table = {size: measure_fit_times(*map(int, size.split("x"))) for size in parser.parse_args().sizes}
    print(pd.DataFrame(table).T.round(3).to_string())

"""Measure whether pretraining on western North America improves a network fitted on two months of the east.

    python benchmarks/transfer.py ncep_air_6h_namerica.zarr

The data is NCEP's 6-hourly air temperature of 2013 and 2014, on 25 x 53 cells. The source year ends before the short
record begins, which ends before the scored months. Every network uses the same training options on the short record.
"""

from argparse import ArgumentParser
from itertools import product
from time import process_time

import xarray as xr

import fieldcast as fc

NETWORK = "mslkstnet"
WINDOW = {"history": 8, "horizon": 4}
TRAINING_OPTIONS = WINDOW | {"batch_size": 8, "precision": "float32"}
SOURCE_OPTIONS = TRAINING_OPTIONS | {"max_steps": 600}
SHORT_RECORD_OPTIONS = TRAINING_OPTIONS | {"max_steps": 150, "validate_every": 25, "calibration": False}
INITIALIZATIONS = "linear", "scratch", "forecasting", "masking"


def fit_model(initialization: str, west: xr.Dataset, short_record: xr.Dataset, seed: int) -> fc.Model:
    if initialization == "linear":
        return fc.fit(short_record, "linear", **WINDOW, calibration=False)
    source = None
    if initialization == "forecasting":
        source = fc.fit(west, NETWORK, **SOURCE_OPTIONS, calibration=False, seed=seed)
    elif initialization == "masking":
        source = fc.pretrain(west, NETWORK, **SOURCE_OPTIONS, seed=seed)
    return fc.fit(short_record, NETWORK, init=source, **SHORT_RECORD_OPTIONS, seed=seed)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--starts", choices=INITIALIZATIONS, nargs="+", default=INITIALIZATIONS)
    args = parser.parse_args()
    data = fc.read(args.data).load()
    half = data.sizes["lon"] // 2
    west = data.isel(lon=slice(half)).sel(time="2013")
    east = data.isel(lon=slice(half, None)).sel(time=slice("2014-01", "2014-04"))
    for initialization, seed in product(args.starts, args.seeds):
        start_time = process_time()
        model = fit_model(initialization, west, east.sel(time=slice("2014-02")), seed)
        rmse = fc.evaluate(model, east, by_lead=False)["rmse"].iloc[0]
        print(
            f"{initialization:12} seed {seed}: RMSE {rmse:.3f} K in {process_time() - start_time:.0f} CPU seconds",
            flush=True,
        )


if __name__ == "__main__":
    main()

"""Report each head's RMSE and uncalibrated 90% coverage on the last fifth of a record, after fitting on the rest."""

import argparse
from time import process_time

import numpy as np
import pandas as pd
import xarray as xr

import fieldcast as fc
from fieldcast.core.prediction import PredictionRequest
from fieldcast.core.sampling import sample_stratified

CONFIGURATIONS = {
    "point": {},
    "gaussian": {"objective": "gaussian"},
    "quantile": {"objective": "quantile"},
    "mc_dropout=0.1": {"mc_dropout": 0.1},
    "gaussian, ensemble=3": {"objective": "gaussian", "ensemble": 3},
}


def compute_scores(data: xr.Dataset, name: str, **options: object) -> dict[str, float]:
    split_index, start_time = int(0.8 * data.sizes["time"]), process_time()
    model = fc.fit(data.isel(time=slice(split_index)), name, calibration=False, progress=False, **options)
    results = {"CPU seconds": process_time() - start_time}
    record = model.read(data).record
    origins = record.find_origins(model.history, model.horizon)
    origins = sample_stratified(origins[origins > model.training_coverage.last], 128)
    prediction = model.forecaster.predict_distribution(record, origins, PredictionRequest((0.05, 0.95)))
    errors = record.read_targets(origins, model.horizon) - prediction.forecast
    results["rmse"] = np.sqrt(np.nanmean(errors**2))
    if prediction.offsets is not None:
        low, high = prediction.offsets
        results["coverage"] = ((low <= errors) & (errors <= high))[~np.isnan(errors)].mean()
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--model", default="mlp")
    parser.add_argument("--horizon", type=int, default=4)
    parser.add_argument("--max-steps", type=int, default=300)
    arguments = parser.parse_args()
    data, common = fc.read(arguments.path).load(), {"horizon": arguments.horizon, "max_steps": arguments.max_steps}
    rows = {
        label: compute_scores(data, arguments.model, **common, **options) for label, options in CONFIGURATIONS.items()
    }
    print(pd.DataFrame.from_dict(rows, orient="index").round(3))

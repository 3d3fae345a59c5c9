"""Score each model on the last fifth of each record, after fitting on the rest."""

import argparse
from pathlib import Path

import pandas as pd

import fieldcast as fc
from fieldcast.forecasters.registry import MODELS


def compute_score(record: str, name: str, args: argparse.Namespace) -> float:
    path, variable, horizon = record.rsplit(":", 2)
    stations_path = Path(path).with_name("stations.csv")
    data = fc.read(path, stations=stations_path if stations_path.exists() else None)
    name = "lstm" if "station" in data.dims and not MODELS[name].stations else name
    options = {"target": variable or None, "horizon": int(horizon), "time_budget": args.budget}
    model = fc.fit(data.isel(time=slice(int(0.8 * data.sizes["time"]))), name, **options)
    metrics = "coverage" if args.coverage else ()
    scores = fc.evaluate(model, data, by_lead=False, metrics=metrics, equal_weights=not args.coverage)
    return scores[metrics or "rmse"].iloc[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", nargs="+", help="PATH:VARIABLE:HORIZON, with stations.csv beside a table")
    parser.add_argument("--models", nargs="+", default=["auto", "multiscale", "var", "linear", "persistence"])
    parser.add_argument("--budget", type=float, default=120, help="seconds for each fit")
    parser.add_argument("--coverage", action="store_true", help="report the coverage of 90%% intervals instead of RMSE")
    arguments = parser.parse_args()
    rows = {
        record: {name: compute_score(record, name, arguments) for name in arguments.models}
        for record in arguments.records
    }
    print(pd.DataFrame(rows).T.round(3).to_string())

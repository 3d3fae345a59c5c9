"""The STARIMA family on real records, and against reference values for the Irish wind data."""

import json

import numpy as np
import pandas as pd
import pytest
from support.space_time import get_estimates

import fieldcast as fc


@pytest.fixture(scope="module")
def reference_directory(real_data):
    return real_data / "reference" / "irish_wind_starima"


@pytest.fixture(scope="module")
def wind(reference_directory):
    return fc.read(reference_directory / "wind_input.csv", stations=reference_directory / "stations.csv")


@pytest.mark.parametrize(("errors", "key"), [("auto", "se_clustered_by_time"), ("classical", "se_classical")])
def test_pooled_models_match_reference_values(reference_directory, wind, errors, key):
    options = {"climatology": False, "horizon": 5, "standard_errors": errors}
    expected = json.loads((reference_directory / "star_2_1.json").read_text())["numpy_ols"]
    model = fc.fit(wind, "star", order=(2, 0, 0), weights=reference_directory / "weights.csv", **options)
    np.testing.assert_allclose(get_estimates(model)[0], expected["coef"], atol=1e-8, rtol=0)
    np.testing.assert_allclose(get_estimates(model, "std_error")[0], expected[key], rtol=1e-6)
    np.testing.assert_allclose(model.predict(wind)["value"], expected["forecast"], atol=1e-9, rtol=0)

    expected = json.loads((reference_directory / "starma_1_1_1.json").read_text())["numpy_cls"]
    model = fc.fit(wind, "starima", order=(1, 0, 1), **options)
    np.testing.assert_allclose(get_estimates(model)[0] * [1, 1, -1, -1], expected["coef"], atol=1e-5, rtol=0)
    np.testing.assert_allclose(get_estimates(model, "std_error")[0], expected[key], rtol=1e-5)


def test_gstar_matches_reference_values(reference_directory, wind):
    model = fc.fit(wind, "gstar", order=(1, 0, 0), climatology=False, horizon=5)
    table = pd.read_csv(reference_directory / "gstar_1_1_coefficients.csv")
    forecasts = pd.read_csv(reference_directory / "gstar_1_1_forecasts.csv").query("source == 'numpy'")
    np.testing.assert_allclose(get_estimates(model), table[["phi10_numpy", "phi11_numpy"]], atol=1e-9, rtol=0)
    np.testing.assert_allclose(
        get_estimates(model, "std_error"), table[["se10_numpy", "se11_numpy"]], atol=1e-9, rtol=0
    )
    np.testing.assert_allclose(model.predict(wind)["value"], forecasts[table["station"]], atol=1e-9, rtol=0)


@pytest.mark.parametrize(
    ("source", "target", "strides"),
    [
        ("stations/irish_wind/values.csv", None, {}),
        ("stations/german_pm10/values.csv", None, {"station": 2}),
        ("stations/gstar_cpi_java/values.csv", None, {}),
        ("stations/la_traffic_speed/values.csv", None, {}),
        ("stations/noaa_us_daily/values_long.csv.gz", ["Tmax", "Tmin"], {"station": 3}),
        ("stations/nasa_power_beijing_hourly", "T2M", {"station": 2}),
        ("grids/ncep_air_6h_namerica.zarr", None, {"lat": 3, "lon": 3}),
    ],
)
def test_default_gstarima_rmse_is_near_linear_baseline(real_data, source, target, strides):
    stations_path = (real_data / source).with_name("stations.csv")
    data = fc.read(real_data / source, stations=stations_path if stations_path.exists() else None)
    data = data.thin(strides).tail(time=2000)
    training_data = data.isel(time=slice(int(0.8 * data.sizes["time"])))
    gstarima = fc.fit(training_data, "gstarima", target=target)
    linear = fc.fit(training_data, "linear", target=target, calibration=False)
    errors = [fc.evaluate(model, data, by_lead=False)["rmse"].iloc[0] for model in (gstarima, linear)]
    assert errors[0] < (1.1 if "cpi" in source else 1.06) * errors[1]  # the CPI data has only ten forecasts
    forecast = gstarima.predict(data, quantiles=[0.05, 0.95], horizon=120)
    assert all(np.isfinite(variable).mean() > 0.7 for variable in forecast.values())

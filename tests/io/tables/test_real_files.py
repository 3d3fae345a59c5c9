"""Real tables, compared with pandas."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fieldcast as fc


def assert_values(field, expected):
    """Assert that `field` equals `expected`, a DataFrame over times and stations."""
    assert field.count() == expected.count().sum()
    assert_allclose(field.sel(time=expected.index.values, station=list(expected.columns)), expected, rtol=1e-14)


@pytest.mark.parametrize("name", ["irish_wind", "german_pm10", "gstar_cpi_java", "la_traffic_speed"])
def test_wide_tables_match_pandas(real_data, name):
    directory = real_data / "stations" / name
    data = fc.read(directory)
    values = pd.read_csv(directory / "values.csv", index_col=0, parse_dates=True)
    assert_values(data["value"], values)
    locations = pd.read_csv(directory / "stations.csv", index_col=0).rename(index=str).loc[values.columns]
    assert_allclose(np.c_[data["lat"], data["lon"]], locations.iloc[:, -2:], rtol=1e-14)


def test_long_table_matches_pandas(real_data):
    directory = real_data / "stations/noaa_us_daily"
    data = fc.read(directory)
    rows = pd.read_csv(directory / "values_long.csv.gz", parse_dates=["date"], dtype={"station": str})
    for name in rows.columns[2:]:
        assert_values(data[name], rows.pivot(index="date", columns="station", values=name))


def test_ghcn_elements_match_pandas(real_data):
    directory = real_data / "stations/ghcn_daily_raw"
    data = fc.read(directory)
    rows = pd.concat(pd.read_csv(path, parse_dates=["date"]).assign(station=path.stem) for path in directory.iterdir())
    for name, element_rows in rows.groupby("attr"):
        assert_values(data[name], element_rows.pivot(index="date", columns="station", values="value"))


def test_power_hourly_matches_pandas(real_data):
    directory = real_data / "stations/nasa_power_beijing_hourly"
    data = fc.read(directory)
    assert_array_equal(data["time"], pd.date_range("2020", periods=8784, freq="h"))
    for path in directory.iterdir():
        for name, values in pd.read_csv(path, skiprows=13).iloc[:, 4:].items():
            assert_allclose(data[name].sel(station=path.stem), values, rtol=1e-14)


def test_power_monthly_matches_pandas(real_data):
    path = real_data / "formats/nasa_power_monthly_wide.csv"
    data = fc.read(path)
    for name, rows in pd.read_csv(path, skiprows=19).groupby("PARAMETER"):
        assert_allclose(data[name][:, 0], rows.loc[:, "JAN":"DEC"].to_numpy().ravel(), rtol=1e-14)


@pytest.mark.parametrize(
    ("source", "target", "expected_times"),
    [
        ("stations/irish_wind", "value", ["1979-01-01", "1979-01-02"]),
        ("stations/german_pm10", "value", ["2010-01-01", "2010-01-02"]),
        ("stations/gstar_cpi_java", "value", ["2014-10-31", "2014-11-30"]),
        ("stations/la_traffic_speed", "value", ["2012-03-08T00:00", "2012-03-08T00:05"]),
        ("stations/noaa_us_daily", "Tmax", ["1994-01-01", "1994-01-02"]),
        ("stations/ghcn_daily_raw", "TMAX", ["2015-02-06", "2015-02-07"]),
        ("stations/nasa_power_beijing_hourly", "T2M", ["2021-01-01T00", "2021-01-01T01"]),
        ("formats/nasa_power_monthly_wide.csv", "T2M", ["2026-01", "2026-02"]),
    ],
)
def test_forecast_continues_table_times(real_data, source, target, expected_times):
    data = fc.read(real_data / source)
    forecast = fc.fit(data, "persistence", target=target, horizon=2).predict(data)
    assert_array_equal(forecast["time"], np.array(expected_times, "M8[ns]"))


def test_table_without_time_is_rejected(real_data):
    with pytest.raises(fc.FieldcastError, match="no time column"):
        fc.read(real_data / "grids/mnist_5k.csv.gz")

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from pykrige.ok import OrdinaryKriging
from scipy.spatial.distance import cdist
from support.fields import make_grid

import fieldcast as fc
from fieldcast.core.errors import DataError, FieldcastError
from fieldcast.core.record import VariableRoles
from fieldcast.core.sampling import sample_stratified
from fieldcast.data.schema import Schema
from fieldcast.evaluation.splitters import drop_missing_steps
from fieldcast.inference.kriging import krige_fields, krige_to_locations
from fieldcast.spatial.kriging import VARIOGRAM_SHAPES, Kriging, Variogram, compute_empirical_variogram, fit_variogram
from fieldcast.spatial.points import Points

TOWNS = {"Athy": (53.0, -7.0), "Birr": (53.1, -7.9)}


def sample_gaussian_fields(points, steps, seed=0):
    """Sample fields with the variogram 0.1 + 1 - exp(-3 h / 40)."""
    covariance = np.exp(-3 * cdist(points, points) / 40) + 0.1 * np.eye(len(points))
    return np.random.default_rng(seed).normal(size=(steps, len(points))) @ np.linalg.cholesky(covariance).T


def make_station_dataset(size=20):
    lat, lon = np.random.default_rng(0).uniform((52, -10), (55, -6), (size, 2)).T
    values = 10 + sample_gaussian_fields(20 * np.c_[lat, lon], 60)
    coords = {"time": pd.date_range("2020", periods=60), "station": [f"S{index}" for index in range(size)]}
    coords |= {"lat": ("station", lat), "lon": ("station", lon)}
    return xr.Dataset({"wind": (("time", "station"), values, {"units": "knots"})}, coords)


def krige_last_step(data, targets):
    """Krige the last step to `targets`. Return it as a forecast Dataset, and its variance."""
    data = fc.read(data)
    schema = Schema.from_dataset(data, VariableRoles(tuple(data.data_vars)))
    record = drop_missing_steps(schema.to_record(data))
    target_schema, values, variance = krige_to_locations(
        schema, record, record.read(record.time_indices[-1:])[None], targets
    )
    return target_schema.to_forecast_dataset(values, len(record.time_indices), record.time_axis, False), variance


def compute_rms(values):
    return np.sqrt(np.mean(np.square(values)))


@pytest.mark.parametrize("shape", ["exponential", "spherical"])
@pytest.mark.parametrize("neighbor_count", [8, 40])
def test_kriging_matches_pykrige(shape, neighbor_count):
    rng = np.random.default_rng(0)
    sources, targets, values = rng.uniform(0, 50, (40, 2)), rng.uniform(0, 50, (15, 2)), rng.normal(size=40)
    oracle = OrdinaryKriging(*sources.T, values, shape, {"psill": 2.0, "range": 30.0, "nugget": 0.3})
    expected = oracle.execute("points", *targets.T, backend="loop", n_closest_points=neighbor_count)
    kriging = Kriging.from_points(Points(sources), Points(targets), Variogram(shape, 30, 2, 0.3), neighbor_count)
    np.testing.assert_allclose([kriging(values), kriging.variance], np.array(expected), atol=1e-8)


def test_kriging_across_antimeridian_matches_pykrige():
    rng = np.random.default_rng(0)
    sources, targets = (rng.uniform((60, 178), (62, 182), (size, 2)) for size in (25, 6))
    sources[:, 1] = (sources[:, 1] + 180) % 360 - 180
    values, parameters = rng.normal(size=25), {"psill": 1.0, "range": 2.0, "nugget": 0.1}
    oracle = OrdinaryKriging(*sources.T[::-1], values, "exponential", parameters, coordinates_type="geographic")
    variogram = Variogram("exponential", 2 * 111.195, 1, 0.1)
    kriging = Kriging.from_points(
        Points.from_coordinates(sources, True), Points.from_coordinates(targets, True), variogram
    )
    expected = np.array(oracle.execute("points", *targets.T[::-1]))
    np.testing.assert_allclose([kriging(values), kriging.variance], expected, atol=1e-4)


@given(st.sampled_from(list(VARIOGRAM_SHAPES)), st.integers(2, 60), st.sampled_from([0, 0.5]), st.integers(0, 99))
def test_kriging_is_exact_at_sources_and_stable_with_duplicates(shape, size, nugget, seed):
    rng = np.random.default_rng(seed)
    sources, values = rng.integers(0, 6, (size, 2)).astype(float), rng.normal(size=size)
    targets = np.r_[sources[:1], rng.uniform(0, 5, (5, 2))]
    kriging = Kriging.from_points(Points(sources), Points(targets), Variogram(shape, 4, 1, nugget))
    np.testing.assert_allclose(kriging.weights.sum(axis=1), 1)
    assert kriging(values)[0] == pytest.approx(values[(sources == sources[0]).all(axis=1)].mean())
    assert kriging.variance[0] == 0
    assert (kriging.variance[1:] > 0).all()
    assert abs(kriging.weights).max() < 3


def test_empirical_variogram_matches_manual_calculation():
    differences = np.array([[4, 1, np.nan], [np.nan, 3, np.nan]])
    assert np.array(compute_empirical_variogram(np.array([5.0, 2, 9]), differences)).tolist() == [
        [2, 5],
        [2.5, 8],
        [2, 1],
    ]


def test_fit_variogram_recovers_known_variogram_with_gaps():
    rng = np.random.default_rng(1)
    points = rng.uniform(0, 100, (120, 2))
    fields = np.where(rng.random((300, 120)) < 0.3, np.nan, sample_gaussian_fields(points, 300))
    chords = np.array([4, 10, 25])
    np.testing.assert_allclose(fit_variogram(Points(points), fields, "z")(chords), 1.1 - np.exp(-0.075 * chords), 0.1)


def test_kriging_variance_includes_unknown_location_mean():
    rng = np.random.default_rng(2)
    points = rng.uniform(0, 100, (500, 2))
    fields = sample_gaussian_fields(points, 100) + rng.normal(0, 2, 500)
    sources = Points(points[:200])
    kriging = Kriging.from_points(sources, Points(points[200:]), fit_variogram(sources, fields[:, :200], "z"))
    assert compute_rms((kriging(fields[:, :200]) - fields[:, 200:]) / np.sqrt(kriging.variance)) == pytest.approx(
        1, abs=0.15
    )


def test_target_locations_accept_all_input_formats(tmp_path):
    table = pd.DataFrame(TOWNS, ["Latitude", "Longitude"]).T
    table.rename_axis("name").to_csv(tmp_path / "towns.csv", sep=";", decimal=",")
    expected, _ = krige_last_step(make_station_dataset(), TOWNS)
    assert expected["wind"].dims == ("time", "station")
    assert expected["wind"].units == "knots"
    assert expected["station"].values.tolist() == ["Athy", "Birr"]
    assert expected["lon"].values.tolist() == [-7, -7.9]
    for targets in (table, str(tmp_path / "towns.csv")):
        xr.testing.assert_identical(krige_last_step(make_station_dataset(), targets)[0], expected)
    for targets in (list(TOWNS.values()), {"lat": [53.0, 53.1], "lon": [-7.0, -7.9]}):
        actual = krige_last_step(make_station_dataset(), targets)[0]
        xr.testing.assert_identical(actual, expected.assign_coords(station=["place1", "place2"]))


def test_kriging_selects_sources_per_variable():
    data = make_station_dataset()
    data["gust"] = (2 * data["wind"]).where(data["station"] != "S0")
    actual, variance = krige_last_step(data, (data["lat"].item(0), data["lon"].item(0)))
    gust_only, _ = krige_last_step(
        data[["gust"]].isel(station=slice(1, None)), (data["lat"].item(0), data["lon"].item(0))
    )
    assert actual["wind"].item() == pytest.approx(data["wind"][-1, 0].item())
    assert actual["gust"].item() == gust_only["gust"].item()
    assert variance[0, 0] == 0 < variance[1, 0]


def test_kriging_accepts_masked_grid_source():
    rows, columns = np.indices((8, 8))
    data = make_grid(np.where(rows + columns > 11, np.nan, rows + 2 * columns + np.arange(9)[:, None, None]))
    data = data.assign_coords(lat=data["lat"].astype("float32"))
    actual, variance = krige_last_step(data, [(54.65, 0.0), (54.7, 0.05)])
    np.testing.assert_allclose(actual["t2m"][0], [8 + 3.5 + 5, 8 + 3 + 6], atol=0.02)
    assert variance[0, 1] == 0 < variance[0, 0]


def test_kriging_variance_is_zero_for_constant_field():
    actual, variance = krige_last_step(make_station_dataset() * 0 + 3, TOWNS)
    np.testing.assert_allclose(actual["wind"], 3)
    assert not variance.any()


def test_coefficients_are_kriged_independently():
    data = make_station_dataset(40)
    geometry = Schema.from_dataset(data, VariableRoles(("wind",))).geometry
    values = np.stack([data["lat"].values, 1e-6 * data["lon"].values])
    values[0, :5] = np.nan
    np.testing.assert_allclose(krige_fields(geometry, values, TOWNS), [[53, 53.1], [-7e-6, -7.9e-6]], rtol=0.005)


def test_kriging_warns_about_extrapolation(caplog):
    krige_last_step(make_station_dataset(40), TOWNS)
    assert not caplog.text
    _, variance = krige_last_step(make_station_dataset(40), TOWNS | {"Sea": (53.5, -14.5)})
    assert "extrapolates to Sea" in caplog.text
    assert variance[0].argmax() == 2


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        ({"Athy": (-7, 53)}, r"(?s)Athy.*swapped"),
        ({"Oslo": (60, 10.7)}, r"(?s)Oslo.*Check the coordinates"),
        ([(116, 40)], "not a latitude"),
        ([(53, np.nan)], "not a coordinate"),
        ([], "no locations"),
        ({}, "no locations"),
        ([(53, -7, 0)], "nor pairs"),
        (["Athy"], "nor pairs"),
        ({"Athy": 53, "Birr": -7}, "nor pairs"),
        (pd.DataFrame({"x": [1], "y": [2]}), "are in lat and lon"),
        (pd.DataFrame({"name": ["A", "A"], "lat": 53, "lon": -7}), "'A' is not a new name"),
        ("absent.csv", "absent.csv"),
    ],
)
def test_invalid_target_locations_raise_descriptive_error(targets, message):
    with pytest.raises(FieldcastError, match=message):
        krige_last_step(make_station_dataset(), targets)


def test_kriging_requires_three_stations_with_coordinates():
    for data in (make_station_dataset(2), make_station_dataset().drop_vars(["lat", "lon"])):
        with pytest.raises(DataError, match="needs 3 locations"):
            krige_last_step(data, TOWNS)


@pytest.mark.parametrize(
    ("name", "variable", "fold_count", "steps"),
    [("irish_wind", "value", 12, 60), ("german_pm10", "value", 3, 20), ("noaa_us_daily", "Tmax", 3, 20)],
)
def test_kriging_outperforms_nearest_neighbor_on_held_out_stations(real_data, name, variable, fold_count, steps):
    """Each fold's variogram is fitted on the stations of the other folds."""
    field = fc.read(real_data / "stations" / name)[variable]
    points, values = Points.from_coordinates(np.c_[field["lat"], field["lon"]], True), field.values
    first, second = np.array_split(np.arange(len(values)), 2)
    training, testing = values[sample_stratified(first, 512)], values[sample_stratified(second, steps)]
    groups, rows = np.arange(len(points)) % fold_count, []
    variograms = [
        fit_variogram(points[groups != fold], training[:, groups != fold], variable) for fold in range(fold_count)
    ]
    for held_out in np.flatnonzero(np.isfinite(testing).any(axis=0)):
        is_other = np.arange(len(points)) != held_out
        for step in testing[np.isfinite(testing[:, held_out])]:
            is_source = is_other & np.isfinite(step)
            kriging = Kriging.from_points(points[is_source], points[~is_other], variograms[groups[held_out]])
            nearest = points[is_source].find_nearest(points[~is_other], 1)[0].item()
            rows.append(
                (
                    kriging(step[is_source])[0] - step[held_out],
                    step[is_source][nearest] - step[held_out],
                    kriging.variance[0],
                )
            )
    errors, nearest_errors, variances = np.array(rows).T
    scaled = np.abs(errors) / np.sqrt(variances)
    print(
        f"{name}: {compute_rms(errors):.2f}, {compute_rms(nearest_errors):.2f}, {compute_rms(scaled):.2f}, "
        f"{np.mean(scaled < 1.96):.1%}"
    )
    assert compute_rms(errors) < compute_rms(nearest_errors)
    assert 0.6 < compute_rms(scaled) < 1.3  # the PM10 stations differ less in the later years than in the earlier

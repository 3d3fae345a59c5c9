"""Tests of bounds and conserved totals against hand-computed values and a general-purpose optimizer."""

import json

import numpy as np
import pytest
import xarray as xr
from scipy.optimize import minimize
from support.fields import fit_quickly, generate_red_noise, make_grid, make_record

import fieldcast as fc
from fieldcast.data.constraints import project_to_totals
from fieldcast.forecasters.constraint_config import ConstraintConfig

LATITUDES = [75.0, 55, 35, 15]


def make_fraction_data(steps=120, seed=0):
    """Return values in [0, 1], often at a bound, on cells of very different areas, one of them never observed."""
    data = make_grid((0.5 + 0.4 * generate_red_noise(steps, autocorrelation=0.9, seed=seed)).clip(0, 1), name="c")
    data["c"][:, 1, 1] = np.nan
    return data.assign_coords(lat=LATITUDES)


def compute_weighted_total(field):
    return (field.astype(float) * np.cos(np.radians(field["lat"]))).sum(["lat", "lon"])


def fit_model(data, model="linear", **options):
    return fit_quickly(data, model, **{"calibration": False} | options)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ((0, 1), (0, 1)),
        ("-5,5", (-5, 5)),
        ("0,", (0, None)),
        (":100", (None, 100)),
        ("(0, None)", (0, None)),
        ([0, np.inf], (0, None)),
        (np.array([1, 2]), (1, 2)),
        (False, (None, None)),
        (None, (None, None)),
        ("off", (None, None)),
        (True, "auto"),
        ({"a": (0, None), "b": False}, (("a", (0, None)), ("b", (None, None)))),
        ("a=0:,b=-1,1;t[level=850]=off", (("a", (0, None)), ("b", (-1, 1)), ("t[level=850]", (None, None)))),
    ],
)
def test_bounds_formats_parse_and_round_trip_through_json(value, expected):
    assert ConstraintConfig.parse({"bounds": value}).bounds == expected
    assert ConstraintConfig.parse({"bounds": json.loads(json.dumps(expected))}).bounds == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": (1, 0)}, "below the upper"),
        ({"bounds": (0, np.nan)}, "below the upper"),
        ({"bounds": 0}, r"\(low, high\)"),
        ({"bounds": "0,1,2"}, r"\(low, high\)"),
        ({"bounds": {"d": (0, 1)}}, "no target 'd'"),
        ({"bounds": (0, 0.5)}, "runs from 0 to 1, well outside"),
        ({"conserve": "d"}, "no target 'd'"),
    ],
)
def test_invalid_constraints_raise(options, message):
    with pytest.raises(fc.FieldcastError, match=message):
        fit_model(make_fraction_data(), **options)


def test_conserve_rejects_direction_and_single_series():
    wind = make_grid(generate_red_noise(60) % 360, name="wind_direction", units="degrees")
    for data, message in ((wind, "is a direction"), (make_grid(generate_red_noise(60, (1, 1))), "one location")):
        with pytest.raises(fc.FieldcastError, match=message):
            fit_model(data, conserve=True)


def test_custom_bounds_replace_inferred_bounds():
    falling = make_grid(np.linspace(10, 0, 80)[:, None, None] + np.zeros((4, 5)), name="tp", units="mm")
    lowest = [
        float(fit_model(falling, **options).predict(falling)["tp"].min())
        for options in ({}, {"bounds": (-0.1, None)}, {"bounds": False})
    ]
    np.testing.assert_allclose(lowest, [0, -0.1, -30 / 79], atol=0.01)
    assert lowest[1] >= -0.1


def test_level_bounds_take_precedence_over_variable_bounds():
    falling = make_grid(np.linspace(10, 0, 80)[:, None, None] + np.zeros((4, 5)), name="q").expand_dims(
        level=[850, 500]
    )
    model = fit_model(falling, bounds={"q[level=500]": (-0.2, None), "q": (-0.1, None)})
    np.testing.assert_allclose(model.predict(falling)["q"].min(["time", "lat", "lon"]), [-0.1, -0.2], atol=1e-6)


@pytest.mark.parametrize(("low", "high"), [(0, 1), (0, np.inf), (-np.inf, 0.6), (-np.inf, np.inf)])
def test_projection_matches_constrained_least_squares(low, high):
    rng = np.random.default_rng(0)
    fields, weights = rng.normal(0.5, 1.5, (6, 9)), rng.uniform(0.1, 1, 9)
    totals = rng.uniform(0.05, 0.55, 6) * weights.sum()
    for field, required_total, actual in zip(
        fields, totals, project_to_totals(fields, weights, totals, low, high), strict=True
    ):
        best = minimize(
            lambda x, field=field: weights @ (x - field) ** 2,
            np.full(9, 0.3),
            bounds=[(low, high)] * 9,
            constraints={"type": "eq", "fun": lambda x, required_total=required_total: weights @ x - required_total},
            tol=1e-12,
        )
        np.testing.assert_allclose(actual, best.x, atol=1e-4)


def test_projection_saturates_for_total_at_or_beyond_bounds():
    actual = project_to_totals(np.array([[-1, 0.5, 3]] * 3), np.ones(3), np.array([0, -1, 7]), 0, 1)
    np.testing.assert_array_equal(actual, [[0, 0, 0], [0, 0, 0], [1, 1, 1]])


@pytest.mark.parametrize("model", ["linear", "climatology", "star"])
def test_bounds_and_total_hold_over_long_rollout(model):
    data = make_fraction_data()
    data["c"][-1] = data["c"][-1] ** 8 / 4
    forecast = fit_model(data, model, bounds=(0, 1), conserve=True).predict(data, horizon=40)["c"]
    np.testing.assert_allclose(
        compute_weighted_total(forecast), float(compute_weighted_total(data["c"][-1])), rtol=2e-6
    )
    assert (forecast.min(), forecast.max() <= 1) == (0, True)
    np.testing.assert_array_equal(forecast.isnull(), data["c"][:40].isnull())


def test_members_conserve_total_per_origin_and_target():
    data = make_fraction_data().assign(d=make_fraction_data(seed=1)["c"])
    model, origins = fit_model(data, target=["c", "d"], bounds=(0, 1), conserve="d"), np.array([50, 90])
    members = np.random.default_rng(0).normal(0.5, 1, (5, 2, 3, 2, 20)).astype("float32")
    constrained = model.forecaster.constraints.inverse_transform(members.copy(), model.schema.to_record(data), origins)
    totals = np.nansum(constrained[..., 1, :] * np.cos(np.radians(LATITUDES)).repeat(5), axis=-1)
    np.testing.assert_allclose(totals / compute_weighted_total(data["d"][origins - 1]).values[:, None], 1, rtol=1e-6)
    np.testing.assert_array_equal(constrained[..., 0, :6], members[..., 0, :6].clip(0, 1))
    assert (np.nanmin(constrained), np.nanmax(constrained)) == (0, 1)


def test_predicted_members_and_quantiles_satisfy_constraints():
    data = make_fraction_data(300)
    model = fit_model(data, bounds=(0, 1), conserve=True, calibration=True)
    forecast = model.predict(data, horizon=8, members=4, quantiles=[0.1, 0.9])
    np.testing.assert_allclose(
        compute_weighted_total(forecast["c_member"]), float(compute_weighted_total(data["c"][-1])), rtol=2e-6
    )
    for name in ("c_member", "c_quantile"):
        assert (forecast[name].min(), forecast[name].max()) == (0, 1)


def test_conserved_total_imputes_missing_last_step_values():
    data = make_fraction_data()
    model, incomplete = fit_model(data, conserve=True), data.copy(deep=True)
    incomplete["c"][-1, 3] = np.nan
    np.testing.assert_allclose(
        compute_weighted_total(model.predict(incomplete)["c"]), float(compute_weighted_total(data["c"][-2])), rtol=1e-6
    )
    incomplete["c"][-4:, 0, 0] = np.nan
    imputed = incomplete["c"][-1].fillna(incomplete["c"][-2]).fillna(data["c"].mean("time"))
    np.testing.assert_allclose(
        compute_weighted_total(model.predict(incomplete)["c"]), float(compute_weighted_total(imputed)), rtol=1e-6
    )


def test_constraints_round_trip_through_toml_json_and_model_file(tmp_path, command_line):
    (data := make_fraction_data()).to_netcdf(tmp_path / "c.nc")
    (tmp_path / "c.toml").write_text('conserve = ["c"]\n[bounds]\nc = [0, inf]\n')
    base_command = f"fit {tmp_path}/c.nc --model linear -o {tmp_path}/c.fieldcast --no-calibration --json"
    for options, bounds in (
        (f"--config {tmp_path}/c.toml", [["c", [0, None]]]),
        ("--bounds -0.5,1 --conserve", [-0.5, 1]),
    ):
        plan = json.loads(command_line(f"{base_command} {options}").out)["plan"]
        loaded = fc.load(tmp_path / "c.fieldcast")
        assert plan["bounds"] == bounds
        np.testing.assert_allclose(
            compute_weighted_total(loaded.predict(data)["c"]), float(compute_weighted_total(data["c"][-1])), rtol=1e-6
        )
        for saved_plan in (plan, loaded.plan):
            xr.testing.assert_identical(fc.fit(data, "linear", **saved_plan).predict(data), loaded.predict(data))


@pytest.mark.parametrize("dims", [("lat", "lon"), ("lon", "lat")])
def test_cell_areas_of_polar_caps_and_uneven_grid(dims):
    data = (
        make_grid(np.zeros((3, 4, 3)))
        .assign_coords(lat=[90.0, 30, 10, -10], lon=[350.0, 0, 30])
        .transpose("time", *dims)
    )
    actual = xr.DataArray((geometry := make_record(data).geometry).areas.reshape(geometry.shape), dims=dims)
    expected = np.outer(-np.diff(np.sin(np.radians([90, 60, 20, 0, -20]))), [10, 20, 30])
    np.testing.assert_allclose(actual.transpose("lat", "lon"), expected / expected.max())


def test_cell_areas_of_curvilinear_grid():
    y, x = np.indices((5, 6))
    coords = {"lat": (("y", "x"), lat := 40.0 + 3 * y + x), "lon": (("y", "x"), 3.0 * x - y)}
    data = xr.Dataset({"c": (("time", "y", "x"), np.zeros((3, 5, 6)))}, coords | {"time": np.arange(3)})
    expected = np.cos(np.radians(lat)).ravel()
    np.testing.assert_allclose(make_record(data).geometry.areas, expected / expected.max())


def test_precipitation_bound_tolerates_few_negative_values():
    rain = np.maximum(np.random.default_rng(0).normal(size=(100, 4, 5)), 0) * 5
    rain[3, 0, 0] = -0.1
    data = make_grid(rain, name="precipitation", units="mm")
    assert fc.fit(data, "linear").predict(data, members=5)["precipitation_member"].min() == 0

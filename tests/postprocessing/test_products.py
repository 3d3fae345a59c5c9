import json

import numpy as np
import pandas as pd
import pyproj
import pytest
import rasterio
import xarray as xr
from support.fields import fit_quickly, generate_red_noise, make_grid, make_temperature

import fieldcast as fc

GLOBE = {"lat": np.arange(85.0, -90, -10), "lon": np.arange(5.0, 360, 10)}


def make_ensemble(field, count=19, noise=1.0):
    """Return a forecast whose members are `field` plus independent noise."""
    members = field.expand_dims(member=np.arange(count))
    members = members.copy(data=(members + noise * np.random.default_rng(1).normal(size=members.shape)).astype("f4"))
    return xr.Dataset({field.name: field, f"{field.name}_member": members})


def make_random_ensemble(coords):
    values = np.random.default_rng(0).normal(size=(2, *map(len, coords.values()))).astype("f4")
    times = {"time": pd.date_range("2020-01-01", periods=2)}
    return make_ensemble(xr.DataArray(values, times | coords, name="t2m", attrs={"units": "K"}))


def compute_area_mean(field):
    return field.weighted(np.cos(np.radians(field.lat))).mean(["lat", "lon"])


def make_ring(west, south, east, north):
    return [[west, south], [east, south], [east, north], [west, north], [west, south]]


def make_feature_collection(**polygons):
    shapes = {name: {"type": "MultiPolygon", "coordinates": item} for name, item in polygons.items()}
    feature_list = [
        {"type": "Feature", "properties": {"NAME": name}, "geometry": item} for name, item in shapes.items()
    ]
    return {"type": "FeatureCollection", "features": feature_list}


@pytest.fixture(scope="module")
def daily_data():
    """Return twelve years of daily data, and a forecast that spans a later New Year."""
    reference = make_grid(280 + generate_red_noise(4383), pd.date_range("2008-01-01", periods=4383), units="K")
    return reference, make_ensemble(
        make_grid(280 + generate_red_noise(4), pd.date_range("2020-12-30", periods=4), units="K")["t2m"]
    )


def test_threshold_probabilities_count_members_and_skip_masked_cells():
    field = make_grid(np.zeros((1, 1, 2)), name="rain", units="mm")["rain"].where(lambda item: item.lon < -0.2)
    forecast = xr.Dataset({"rain": field, "rain_member": field + xr.DataArray([0, 0, 1, 5], dims="member")})
    result = fc.products(forecast, above=[0, 2.5], below={"rain": 1})
    assert list(result) == ["rain_above_0", "rain_above_2.5", "rain_below_1"]
    np.testing.assert_array_equal(result.to_dataarray().squeeze(), [[0.5, np.nan], [0.25, np.nan], [0.5, np.nan]])
    assert result["rain_above_2.5"].attrs["long_name"] == "probability that rain is above 2.5 mm"


@pytest.mark.parametrize("memory", [2**27, 2000])
def test_terciles_use_a_date_window_within_the_reference_period(daily_data, memory, monkeypatch):
    reference, forecast = daily_data
    monkeypatch.setattr("fieldcast.core.limits.MEMORY_VALUES", memory)
    reordered = reference.isel(lat=slice(None, None, -1)).assign_coords(lon=reference.lon % 360).chunk(time=500)
    result = fc.products(forecast, reference=reordered, reference_period="2010/2019", window=3).sel(time="2021-01-01")
    days = ["12-29", "12-30", "12-31", "01-01", "01-02", "01-03", "01-04"]
    sample = reference["t2m"].sel(time=slice("2010", "2019"))
    sample, output = sample[sample.time.dt.strftime("%m-%d").isin(days)], forecast.sel(time="2021-01-01")
    lower, upper = np.quantile(sample, [1 / 3, 2 / 3], axis=0)
    np.testing.assert_allclose(result["t2m_anomaly"], output["t2m"] - sample.astype(float).mean("time"), atol=1e-4)
    np.testing.assert_allclose(result["t2m_upper_tercile"], upper, atol=1e-4)
    np.testing.assert_allclose(result["t2m_below_normal"], (output["t2m_member"] < lower).mean("member"), atol=1e-6)
    np.testing.assert_allclose(result["t2m_above_normal"], (output["t2m_member"] > upper).mean("member"), atol=1e-6)
    assert result.attrs["reference_period"] == "2010-01-01 00:00 to 2019-12-31 00:00"


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day"])
def test_normal_matches_time_of_day_and_year_in_any_calendar(calendar):
    times = xr.date_range("2001-01-01", "2004-01-01", freq="12h", calendar=calendar, use_cftime=True)
    reference = make_grid(np.array([100 * time.month + time.hour for time in times]).reshape(-1, 1, 1), times)
    forecast = make_ensemble(make_grid(np.zeros((2, 1, 1)), pd.date_range("2024-07-15", periods=2, freq="12h"))["t2m"])
    assert fc.products(forecast, reference=reference, window=10)["t2m_normal"].values.ravel().tolist() == [700, 712]


def test_terciles_split_ties_and_are_nan_for_dry_cells():
    years = np.array([[0, 0]] * 6 + [[1, 0], [2, 0], [3, 0], [4, 0], [5, 0], [6, 9]])
    reference = make_grid(np.repeat(years, 12, axis=0)[:, None], freq="MS")
    point = make_grid(np.zeros((1, 1, 2)), pd.to_datetime(["2040-03-16"]))["t2m"]
    members = point + xr.DataArray(years[:, 0], dims="member")
    result = fc.products(xr.Dataset({"t2m": point, "t2m_member": members}), reference=reference).squeeze()
    for category in ("below", "near", "above"):
        np.testing.assert_allclose(result[f"t2m_{category}_normal"], [1 / 3, np.nan], atol=1e-6)
    np.testing.assert_allclose(result["t2m_anomaly"], [-1.75, -0.75])


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda reference: reference.sel(time=slice("2019", None)), {}, "too short: it has 31 steps from 2 years"),
        (lambda reference: reference, {"reference_period": "1991/2019"}, "too short for the period 1991/2019"),
        (lambda reference: reference.where(reference.time.dt.month == 6), {}, "too short: nowhere"),
        (
            lambda reference: reference.assign(t2m=reference["t2m"].assign_attrs(units="degC")),
            {},
            "reference, t2m is in degC",
        ),
        (lambda reference: reference.isel(lat=slice(2)), {}, "reference, t2m .* lacks lat"),
        (lambda reference: reference.isel(time=slice(None, None, 2)), {}, "time step is 2 days"),
        (lambda reference: None, {}, "No product"),
        (lambda reference: None, {"above": 1, "window": 3}, "window is for `reference`"),
        (lambda reference: None, {"abov": 1}, "Did you mean 'above'"),
        (lambda reference: None, {"domain": True, "quantiles": 0.99}, "19 members, but the quantile 0.99 requires 99"),
        (lambda reference: None, {"boxes": {"far": (50, 0, 60, 9)}}, "No location"),
        (lambda reference: None, {"boxes": {"flipped": (0, 56, 1, 50)}}, "encloses no area"),
        (
            lambda reference: None,
            {"polygons": make_feature_collection(utm=[[make_ring(4e5, 5e6, 5e5, 6e6)]])},
            "EPSG:4326",
        ),
        (lambda reference: None, {"polygons": {"type": "Polygon"}}, "not valid GeoJSON"),
    ],
)
def test_products_rejects_invalid_input(daily_data, change, options, message):
    with pytest.raises(fc.FieldcastError, match=message):
        fc.products(daily_data[1], reference=change(daily_data[0]), **options)


def test_regional_quantiles_use_member_area_means():
    forecast = make_random_ensemble(GLOBE).where(lambda item: (item.lon > 40) | (item.lat > 0))
    result = fc.products(forecast, domain=True, above=0).sel(region="domain")
    means = compute_area_mean(forecast["t2m_member"])
    np.testing.assert_allclose(result["t2m"], compute_area_mean(forecast["t2m"]), atol=1e-6)
    expected = [means.min("member"), means.median("member"), means.max("member")]
    np.testing.assert_allclose(result["t2m_quantile"], expected, atol=1e-6)
    np.testing.assert_allclose(result["t2m_above_0"], (means > 0).mean("member"), atol=1e-6)


@pytest.mark.parametrize("signed", [False, True])
def test_equivalent_regions_across_the_date_line_have_equal_means(signed):
    forecast = make_random_ensemble(GLOBE)
    field = forecast["t2m"]
    full = field.sel(lat=slice(60, 20), lon=slice(160, 210))
    with_hole = full.where((abs(full.lon - 180) > 10) | (abs(full.lat - 40) > 10))
    polygons = make_feature_collection(
        cut=[[make_ring(160, 20, 180, 60)], [make_ring(-180, 20, -150, 60)]],
        uncut=[[make_ring(160, 20, -150, 60)]],
        eastward=[[make_ring(160, 20, 210, 60)]],
        holed=[[make_ring(160, 20, -150, 60), make_ring(-170, 30, 170, 50)]],
        small=[[make_ring(1, 1, 2, 2)]],
        cap=[[[[0, 70], [120, 70], [-120, 70], [0, 70]]]],
        world=[[make_ring(-180, -90, 180, 90)]],
    )
    if signed:
        forecast = forecast.assign_coords(lon=(forecast.lon + 180) % 360 - 180).sortby("lon").transpose(..., "lat")
    result = fc.products(forecast, boxes={"box": (160, 20, -150, 60)}, polygons=polygons)["t2m"]
    parts = [full] * 4 + [with_hole, field.sel(lat=[5], lon=[5]), field.sel(lat=slice(90, 70)), field]
    np.testing.assert_allclose(result.T, [compute_area_mean(part) for part in parts], atol=1e-6)


def test_cell_weight_is_its_fraction_inside_the_region():
    forecast = make_random_ensemble(GLOBE)
    west, east = forecast["t2m"].sel(lat=5, lon=[355, 5]).T.values
    result = fc.products(forecast, boxes={"a": (-2.5, 0, 10, 10)})["t2m"].squeeze()
    np.testing.assert_allclose(result, 0.2 * west + 0.8 * east, atol=1e-6)


def test_mask_accepts_codes_and_fractions(tmp_path):
    forecast = make_random_ensemble(GLOBE)
    field = forecast["t2m"]
    codes = xr.where(field.lat > 0, 7, 2 * (field.lon > 180)).sortby("lat")
    named = codes.assign_attrs(flag_values=[2, 7], flag_meanings="west north")
    xr.Dataset({"basin": named, "land": (codes == 7) / 2}).to_netcdf(tmp_path / "mask.nc")
    north = compute_area_mean(field.sel(lat=slice(90, 0)))
    for options, names in [
        ({"mask": codes}, ["2", "7"]),
        ({"mask": tmp_path / "mask.nc", "mask_variable": "basin"}, ["west", "north"]),
        ({"mask": tmp_path / "mask.nc", "mask_variable": "land"}, ["land"]),
    ]:
        result = fc.products(forecast, **options)["t2m"]
        assert result["region"].values.tolist() == names
        np.testing.assert_allclose(result[:, -1], north, atol=1e-6)


def test_station_regions_accept_lists_labels_and_polygons(caplog):
    station_coords = {"lat": [50, 51, 60], "lon": [359, 1, 1], "state": ["x", "x", "y"]}
    forecast = make_random_ensemble({"station": ["a", "b", "c"]}).assign_coords(
        {k: ("station", v) for k, v in station_coords.items()}
    )
    polygons = make_feature_collection(south=[[make_ring(-2, 50, 2, 55)]], elsewhere=[[make_ring(20, 0, 30, 9)]])
    result = fc.products(forecast, groups={"pair": ["a", "b"]}, mask="state", polygons=polygons)["t2m"]
    assert result["region"].values.tolist() == ["pair", "x", "y", "south"]
    np.testing.assert_allclose(result[:, [0, 1, 3]].T, [forecast["t2m"][:, :2].mean("station")] * 3, atol=1e-6)
    assert "elsewhere" in caplog.text
    with pytest.raises(fc.FieldcastError, match="no station 'd'"):
        fc.products(forecast, groups={"pair": ["a", "d"]})


def test_polygons_select_cells_of_a_projected_grid():
    forecast = make_random_ensemble({"y": [5500.0, 5600], "x": [350.0, 450, 550, 650]})
    forecast = forecast.assign_coords(crs=((), 0, pyproj.CRS(32632).to_cf()))
    forecast["x"].attrs["units"] = forecast["y"].attrs["units"] = "km"
    result = fc.products(forecast, polygons=make_feature_collection(west=[[make_ring(0, 40, 9, 60)]]))["t2m"].squeeze()
    np.testing.assert_allclose(result, forecast["t2m"][:, :, :2].mean(["y", "x"]), atol=1e-6)


def test_regional_terciles_use_the_forecast_mask_at_each_level(daily_data):
    reference, forecast = (item + xr.DataArray([0, 50], {"level": [850, 500]}) for item in daily_data)
    result = fc.products(forecast.where(forecast.lon < 0), reference=reference, domain=True, window=0).isel(
        time=0, region=0
    )
    sample = compute_area_mean(reference["t2m"].where(reference.lon < 0))[
        reference.time.dt.strftime("%m-%d") == "12-30"
    ]
    np.testing.assert_allclose(result["t2m_lower_tercile"], sample.quantile(1 / 3, "time"), atol=1e-3)


@pytest.fixture(scope="module")
def ensemble_prediction():
    data = make_temperature(400)
    return fit_quickly(data, "linear", calibration=True).predict(data, quantiles=[0.1, 0.9], members=19)


@pytest.mark.parametrize("suffix", ["nc", "zarr", "csv", "parquet", "tif"])
def test_members_quantiles_and_products_round_trip_in_every_format(ensemble_prediction, suffix, tmp_path):
    maps = fc.products(ensemble_prediction, above=280)
    regional = fc.products(ensemble_prediction, domain=True)
    cases = [
        (
            ensemble_prediction,
            "t2m_member",
            {"member": ensemble_prediction["member"].values[3]},
            f"t2m_m{ensemble_prediction.member.values[3]}",
        ),
        (ensemble_prediction, "t2m_quantile", {"quantile": 0.9}, "t2m_q0.9"),
        (maps, "t2m_above_280", {}, "t2m_above_280"),
    ]
    if suffix != "tif":
        cases.append((regional, "t2m_quantile", {"quantile": 0.95}, "t2m_q0.95"))
    for number, (output, name, selection, column_name) in enumerate(cases):
        fc.write(output, path := tmp_path / f"{number}.{suffix}")
        if suffix == "tif":
            with rasterio.open(path) as tiff:
                loaded = tiff.read(
                    [band for band, text in enumerate(tiff.descriptions, 1) if text.split()[0] == column_name]
                )
        elif suffix in ("nc", "zarr"):
            loaded = xr.load_dataset(path)[name].sel(selection)
        else:
            loaded = getattr(pd, f"read_{suffix}")(path)[column_name]
        np.testing.assert_allclose(np.ravel(loaded), output[name].sel(selection).values.ravel(), rtol=1e-6)


@pytest.mark.parametrize("source", ["f.nc", "f.zarr"])
def test_products_command_escapes_names_and_does_not_overwrite_inputs(
    ensemble_prediction, source, command_line, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    fc.write(ensemble_prediction, source)
    make_grid(280 + generate_red_noise(26400)).to_netcdf("past.nc")
    (tmp_path / "r.json").write_text(json.dumps(make_feature_collection(**{"=1+1": [[make_ring(-1, 50, 0, 60)]]})))
    command = f"products {source} --polygons r.json --boxes Süd=-1,50,1,54.85 --below t2m=-5,280 --reference past.nc"
    assert json.loads(command_line(f"{command} -o out.csv --json").out)["regions"] == ["Süd", "=1+1"]
    table = pd.read_csv("out.csv")
    assert table["region"].tolist() == ["Süd", "'=1+1"] * 3
    assert {"lead_time", "init_time", "t2m_below_-5", "t2m_q0.05", "t2m_anomaly", "reference_period"} <= set(table)
    for output in (source, "past.nc"):
        assert "one of the inputs" in command_line(f"{command} -o {output}", 2).err
    assert "GeoTIFF holds a grid" in command_line(f"{command} -o out.tif", 2).err
    fc.write(ensemble_prediction[["t2m"]], "point.nc")
    assert "Predict with `members`" in command_line("products point.nc --above 1 -o out.nc", 2).err


def test_area_weights_handle_curvilinear_grids_and_a_repeated_meridian():
    forecast = make_random_ensemble({"lat": np.arange(10.0, 80), "lon": np.arange(0.0, 360, 5)})
    lat, lon = (item.values for item in xr.broadcast(forecast.lat, forecast.lon))
    curved = forecast.drop_vars(["lat", "lon"]).rename(lat="j", lon="i")
    curved = curved.assign_coords(lat=(("j", "i"), lat), lon=(("j", "i"), lon))
    closed = xr.concat([forecast, forecast.isel(lon=[0]).assign_coords(lon=[360.0])], "lon")
    for item in (curved, closed):
        result = fc.products(item, domain=True)["t2m"].squeeze()
        np.testing.assert_allclose(result, compute_area_mean(forecast["t2m"]), atol=2e-5)


def test_products_accepts_a_single_step_or_location(daily_data):
    reference, forecast = daily_data
    full = fc.products(forecast, reference=reference)
    xr.testing.assert_allclose(fc.products(forecast.isel(time=0), reference=reference), full.isel(time=[0]))
    with pytest.raises(fc.FieldcastError, match="cut to one lat and lon"):
        fc.products(forecast.isel(lat=3, lon=3), reference=reference)
    selection = {"lat": [3], "lon": [3]}
    xr.testing.assert_allclose(fc.products(forecast.isel(selection), reference=reference), full.isel(selection))


def test_window_is_rejected_for_monthly_steps(daily_data):
    months = daily_data[0].resample(time="MS").mean()
    with pytest.raises(fc.FieldcastError, match="window=30"):
        fc.products(make_ensemble(months["t2m"][-2:]), reference=months, window=30)

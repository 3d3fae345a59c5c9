"""Small generated files with the names that the README and the manual use, written when a page refers to them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from scipy.ndimage import gaussian_filter
from support.fields import generate_red_noise

import fieldcast as fc

STATIONS = pd.DataFrame(
    {
        "station": ["RPT", "VAL", "ROS", "DUB", "BEL", "MAL"],
        "lat": [51.8, 51.93, 52.28, 53.43, 54.23, 55.37],
        "lon": [-8.25, -10.25, -6.36, -6.25, -10.0, -7.33],
    }
)
HOURS = pd.date_range("2022-12-22", periods=300, freq="h", unit="ns")  # the pages fit through 2022, and score the rest
MONTHS = pd.date_range("1991-01", "2020-12", freq="MS")
BRITAIN = {"latitude": 54 - 0.5 * np.arange(6), "longitude": -4 + 0.5 * np.arange(8)}
PACIFIC = {"latitude": np.linspace(-6, 6, 4), "longitude": np.linspace(180, 250, 5)}


def make_field(level, times=HOURS, space=BRITAIN, cycle=24, seed=0, **attrs):
    """Return a sinusoidal cycle plus autocorrelated noise."""
    noise = generate_red_noise(len(times), tuple(map(len, space.values())), seed=seed)
    values = level + 3 * np.sin(2 * np.pi * np.arange(len(times)) / cycle)[:, None, None] + noise
    return xr.DataArray(values.astype("float32"), {"time": times, **space}, attrs=attrs)


def make_era5(**options):
    return make_field(280, units="K", **options).to_dataset(name="t2m")


def make_weather():
    winds = {name: make_field(0, seed=seed, units="m s-1") for seed, name in enumerate(("u10", "v10"), 1)}
    return make_era5().assign(
        d2m=make_field(276, seed=3, units="K"), pm25=make_field(20, seed=4, units="ug m-3"), **winds
    )


def make_ocean(name, level, **attrs):
    return make_field(level, MONTHS, PACIFIC, 12, seed=level, **attrs).to_dataset(name=name)


def make_cloudy_sst():
    sst = make_ocean("sst", 27, units="degC").isel(time=slice(100))
    hidden = np.zeros(sst["sst"].shape, bool)
    hidden[[20, 50, 80], :2, :3] = True
    return sst.where(~hidden)


def make_radar():
    """Return showers that move one cell per step."""
    strip = gaussian_filter(np.random.default_rng(0).normal(size=(24, 120)), 2.5).clip(0) * 3
    frames = np.stack([strip[:, step : step + 24] for step in range(90)]).astype("float32")
    coords = {"time": pd.date_range("2020-01-01", periods=90, freq="5min"), "y": np.arange(24), "x": np.arange(24)}
    return xr.DataArray(frames, coords, attrs={"units": "mm"}).to_dataset(name="precip")


def make_external_forecast():
    """Return an external forecast that is initialized every six hours, and equals the truth plus 1 K."""
    starts = xr.DataArray(np.arange(0, 276, 6), dims="init_time")
    leads = xr.DataArray(np.arange(1, 25), dims="lead_time")
    forecast = make_era5().isel(time=starts + leads).drop_vars("time")
    forecast["t2m"].values += 1
    return forecast.assign_coords(init_time=HOURS[starts.values], lead_time=pd.to_timedelta(leads.values, "h"))


def make_wind():
    days = pd.date_range("2020-01-01", periods=300, name="date")
    local_noise = generate_red_noise(300, (6,), autocorrelation=0.6)
    shared_noise = generate_red_noise(300, (1,), autocorrelation=0.6, seed=1)
    values = 12 + local_noise + shared_noise
    return pd.DataFrame(values.round(2), days, STATIONS["station"].tolist())


def make_netcdf_writer(make):
    return lambda path: make().to_netcdf(path)


def make_directory_writer(**members):
    def write(path):
        path.mkdir()
        for name, writer in members.items():
            writer(path / name)

    return write


def make_geojson_writer(west, south, east, north):
    ring = [[west, south], [east, south], [east, north], [west, north], [west, south]]
    feature = {"type": "Feature", "properties": {"name": "a"}, "geometry": {"type": "Polygon", "coordinates": [ring]}}
    return lambda path: path.write_text(json.dumps({"type": "FeatureCollection", "features": [feature]}))


def write_stations(path):
    STATIONS.to_csv(path, index=False)


def write_wind_table(path):
    make_wind().to_csv(path)


def write_wind_model(path):
    fc.fit(make_wind(), "linear", stations=STATIONS).save(path)


def write_weights(path):
    pd.DataFrame((1 - np.eye(6)) / 5, STATIONS["station"], STATIONS["station"].tolist()).to_csv(path)


def write_grib(path):
    from cfgrib.xarray_to_grib import canonical_dataarray_to_grib

    with path.open("wb") as file:
        keys = {"typeOfLevel": "heightAboveGround", "level": 2, "paramId": 167}
        canonical_dataarray_to_grib(make_era5()["t2m"], file, keys, default_grib_keys={})


def write_flows(path):
    import h5py

    with h5py.File(path, "w") as file:
        file["flows"] = generate_red_noise(20, (2, 4, 4))


def write_mnist(path):
    digits = np.random.default_rng(0).integers(0, 256, (2, 10, 28, 28), np.uint8)
    np.savez(path, x_train=digits[0], x_test=digits[1])


FILE_WRITERS = {
    "era5.nc": make_netcdf_writer(make_era5),
    "era5.grib": write_grib,
    "era5.zarr": lambda path: make_era5().to_zarr(path, zarr_format=2),
    "era5/": make_directory_writer(
        **{f"{year}.nc": make_netcdf_writer(lambda year=year: make_era5().sel(time=year)) for year in ("2022", "2023")}
    ),
    "t2m.fieldcast": lambda path: fc.fit(make_era5().sel(time="2022"), "linear", history=4).save(path),
    "west.nc": make_netcdf_writer(lambda: make_era5(space=BRITAIN | {"longitude": BRITAIN["longitude"] - 20}, seed=1)),
    "east.nc": make_netcdf_writer(make_era5),
    "weather.nc": make_netcdf_writer(make_weather),
    "observed.nc": make_netcdf_writer(lambda: make_era5().isel(time=slice(271))),
    "ifs.nc": make_netcdf_writer(make_external_forecast),
    "runs/": make_directory_writer(**{"all.nc": make_netcdf_writer(make_external_forecast)}),
    "sst.nc": make_netcdf_writer(lambda: make_ocean("sst", 27, units="degC")),
    "rain.nc": make_netcdf_writer(lambda: make_ocean("tp", 50, units="mm")),
    "ice.nc": make_netcdf_writer(lambda: (make_ocean("ice", 10) / 20).clip(0, 1)),
    "cloudy.nc": make_netcdf_writer(make_cloudy_sst),
    "nino34.csv": lambda path: pd.DataFrame({"time": MONTHS, "nino34": generate_red_noise(360, ())}).to_csv(
        path, index=False
    ),
    "districts.geojson": make_geojson_writer(-170, -5, -120, 5),
    "radar.nc": make_netcdf_writer(make_radar),
    "wind.csv": write_wind_table,
    "stations.csv": write_stations,
    "wind/": make_directory_writer(**{"values.csv": write_wind_table, "stations.csv": write_stations}),
    "wind.fieldcast": write_wind_model,
    "weights.csv": write_weights,
    "towns.csv": lambda path: path.write_text("name,lat,lon\nAthlone,53.42,-7.94\n"),
    "counties.geojson": make_geojson_writer(-11, 51, -7, 55),
    "rain.xlsx": lambda path: make_wind().set_axis(make_wind().index.strftime("%d/%m/%Y")).to_excel(path),
    "gauges.csv": write_stations,
    "flows.h5": write_flows,
    "mnist.npz": write_mnist,
    "mnist_test_seq.npy": lambda path: np.save(path, np.zeros((20, 2, 8, 8), np.uint8)),
}


def write_referenced_files(code):
    """Write the files that `code` names to the working directory, unless an earlier block created them."""
    for name, write in FILE_WRITERS.items():
        if name in code and f"-o {name}" not in code and not Path(name).exists():
            write(Path(name))

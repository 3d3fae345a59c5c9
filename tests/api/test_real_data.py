import numpy as np
import pytest
import xarray as xr

import fieldcast as fc

# path: variable, steps, and the time that follows the last
FILES = {
    "grids/era5-2mt-2019-03-uk.grib": ("t2m", 744, "2019-04-01T00:00"),
    "grids/ncep_air_6h_namerica.zarr": ("air", 2920, "2015-01-01T00:00"),
    "grids/era5_skt_hourly_dhaka": ("skt", 35064, "2025-01-01T00:00"),
    "grids/era5_t2m_monthly_south_brazil.nc": ("t2m", 1023, "2025-04-01T00:00"),
    "grids/sst_noaa_oi_pacific_monthly.nc": ("sst", 348, "2011-01-01T00:00"),
    "grids/ostia_monthly.nc": ("surface_temperature", 54, "2010-10-16T12:00"),
    "grids/A1B_north_america.nc": ("air_temperature", 240, "2100-06-01 00:00"),
    "grids/radar_bom_brisbane_20201031/*_0[0-2]*.nc": ("precipitation", 18, "2020-10-31T03:00"),
    "formats/cal360_tasmax_hadgem2.nc": ("tasmax", 360, "2096-01-01 00:00"),
    "formats/curvilinear_stageiv.nc": ("Total_precipitation_surface_1_Hour_Accumulation", 23, "2018-09-14T18:00"),
    "formats/grib_mixed_t2m_tp.grib": ("tp", 204, "2025-01-01T06:00"),
    "formats/grib_step_only.grib": ("t2m", 73, "2024-01-18T01:00"),
    "formats/packed_int16_global_0_360.nc": ("t2m", 8, "2019-09-01T00:00"),
}


@pytest.mark.parametrize("path", FILES)
def test_forecast_of_a_real_file_starts_at_the_next_time_step(real_data, tmp_path, path):
    name, steps, next_time = FILES[path]
    data = fc.read(real_data / path, variables=name)
    assert data.sizes["time"] == steps
    fc.write(fc.fit(data, "persistence").predict(data), tmp_path / "out.nc")
    forecast = xr.load_dataset(tmp_path / "out.nc")[name]
    assert str(forecast["time"].values[0]).startswith(next_time)
    last = data[name][-1].values
    np.testing.assert_allclose(forecast.values[0][~np.isnan(last)], last[~np.isnan(last)], rtol=1e-6, atol=1e-6)


def test_the_network_beats_every_baseline_on_reanalysis(real_data):
    data = fc.read(real_data / "grids/ncep_air_6h_namerica.zarr").thin(lat=3, lon=3)
    result = fc.forecast(data, "mslkstnet", horizon=12, max_steps=150, calibration=False)
    assert list(result.scores.overall["rmse"].loc["air"].sort_values().index[:2]) == ["mslkstnet", "var"]

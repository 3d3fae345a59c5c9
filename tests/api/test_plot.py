import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import xarray as xr
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba
from PIL import Image
from support.fields import fit_quickly, generate_red_noise, make_grid, make_temperature

import fieldcast as fc
from fieldcast.api import plot
from fieldcast.core.errors import DataError, OptionError
from fieldcast.reporting.animation import MapAnimation
from fieldcast.reporting.color_scales import ColorScale
from fieldcast.reporting.forecast_figures import MapLayerSet
from fieldcast.reporting.maps import draw_maps
from fieldcast.reporting.plot_data import ForecastPlotData
from fieldcast.reporting.style import MISSING_COLOR


def make_forecast(values, dims, name="t2m", attrs=None, **coords):
    times = np.datetime64("2020-01-01", "ns") + np.arange(len(values) + 1) * np.timedelta64(1, "h")
    return xr.Dataset({name: (("time", *dims), values, attrs)}, {"time": times[1:], "init_time": times[0], **coords})


def get_pixel_color(figure, x, y, panel=0):
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    column, row = figure.axes[panel].transData.transform((x, y))
    return np.asarray(canvas.buffer_rgba())[-int(row), int(column)] / 255


def has_value_color(figure, x, y, value, panel=0):
    """Return whether the pixel at (`x`, `y`) has the color that the color scale assigns to `value`."""
    mappable = next(artist for artist in figure.axes[panel].collections if artist.get_array() is not None)
    return np.allclose(get_pixel_color(figure, x, y, panel), mappable.to_rgba(value), atol=0.01)


def make_box_feature(name, west, south, east, north):
    ring = [[west, south], [east, south], [east, north], [west, north], [west, south]]
    return {"type": "Feature", "properties": {"name": name}, "geometry": {"type": "Polygon", "coordinates": [ring]}}


@pytest.mark.parametrize(
    ("lon", "limits", "marked_longitude"),
    [
        ([0, 10, 340, 350], (335, 375), 370),  # a 0..360 file cut across Greenwich
        ([170, -180, -170, -160], (165, 205), 180),
        ([-30, -40, -50, -60], (-65, -25), -40),
    ],
)
@pytest.mark.parametrize("order", [("lat", "lon"), ("lon", "lat")])
def test_maps_draws_cell_at_its_coordinates(lon, limits, marked_longitude, order):
    values = np.zeros((1, 3, 4))
    values[0, 0, 1], values[0, 2, 1] = 10, np.nan
    forecast = make_forecast(values, ("lat", "lon"), lat=[-30, -40, -50], lon=lon).transpose("time", *order)
    figure = plot.maps(forecast)
    assert figure.axes[0].get_xlim() == pytest.approx(limits)
    assert figure.axes[0].get_ylim() == pytest.approx((-55, -25))
    assert has_value_color(figure, marked_longitude + 3, -33, 10)
    assert not has_value_color(figure, marked_longitude + 3, -43, 10)
    assert np.allclose(get_pixel_color(figure, marked_longitude + 3, -53), to_rgba(MISSING_COLOR), atol=0.01)


@pytest.mark.parametrize("west", [-170, 190])
def test_maps_positions_hawaii_coastline(west):
    forecast = make_forecast(np.zeros((1, 2, 2)), ("lat", "lon"), lat=[15, 25], lon=[west, west + 12])
    (coast,) = (artist for artist in plot.maps(forecast).axes[0].collections if isinstance(artist, LineCollection))
    south_point = [west + 170 - 155.68, 18.91]
    assert np.linalg.norm(np.vstack(coast.get_segments()) - south_point, axis=1).min() < 0.15


def test_maps_uses_polar_projection_over_pole():
    y, x = np.mgrid[-20:21:4, -20:21:4] + 0.5
    lat, lon = 90 - np.hypot(x, y), np.degrees(np.arctan2(x, -y))
    figure = plot.maps(make_forecast(x[None], ("j", "i"), lat=(("j", "i"), lat), lon=(("j", "i"), lon)))
    assert has_value_color(figure, 0.5, 0.5, 0.5)
    assert figure.axes[0].get_xlim() == pytest.approx((-21.5, 22.5))


def test_maps_marks_exterior_of_rotated_grid_as_missing():
    j, i = np.mgrid[-3:4, -3:4]
    rain = np.maximum(i + j, 0.0)[None]
    coords = {"lat": (("j", "i"), j + i - 40.0), "lon": (("j", "i"), i - j - 130.0)}
    figure = plot.maps(make_forecast(rain, ("j", "i"), "precip", {"units": "mm"}, **coords))
    assert get_pixel_color(figure, -130, -44).min() == 1
    assert np.allclose(get_pixel_color(figure, -135, -45), to_rgba(MISSING_COLOR), atol=0.01)


def test_maps_shares_value_scale_and_centers_error_scale():
    data = make_temperature()
    forecast = fit_quickly(data.isel(time=slice(-3)), "persistence").predict(data.isel(time=slice(-3)))
    meshes = [axis.collections[0] for axis in plot.maps(forecast, data.sortby("lat")).axes[:9]]
    limits = [(mesh.norm.vmin, mesh.norm.vmax) for mesh in meshes]
    assert len({limit for index, limit in enumerate(limits) if index % 3 < 2}) == 1
    assert len(set(limits[2::3])) == 1
    assert limits[2][0] == -limits[2][1]
    np.testing.assert_allclose(meshes[8].get_array(), (forecast - data)["t2m"].sortby("lat")[-1])


def test_color_scale_marks_clipping_and_draws_zero_white():
    values = np.r_[np.linspace(0, 1, 5000), 50]
    clipped = ColorScale.from_values("plain", "", values)
    assert (clipped.is_clipped, clipped.edges[-1]) == ((False, True), pytest.approx(1))
    assert not np.allclose(*clipped.palette[clipped.to_palette_indices(np.array([0.99, 50]))])
    assert ColorScale.from_values("plain", "", values[:-1]).is_clipped == (False, False)
    rain = np.maximum(generate_red_noise(2), 0)
    figure = plot.maps(make_forecast(rain, ("y", "x"), "precip", {"units": "mm"}))
    dry, wet = figure.axes[0].collections[0].to_rgba(np.array([0, rain[rain > 0].mean()]))
    assert dry.min() == 1 > wet.min()


def test_directions_have_cyclic_color_error_and_mean():
    angles = np.array([[[350.0, 10], [350, 10]]])
    forecast = make_forecast(angles, ("lat", "lon"), "wdir", {"units": "degrees"}, lat=[0, 1], lon=[0, 1])
    plot_data = ForecastPlotData.from_forecast(
        forecast, forecast.assign(wdir=forecast["wdir"].copy(data=360 - angles)), None
    )
    np.testing.assert_allclose(plot_data.error, [[-20, 20, -20, 20]], atol=1e-3)
    _, means = MapLayerSet.from_plot_data(plot_data, make_box_feature("all", -1, -1, 2, 2)).build_forecast_panels(
        plot_data, kriged=False
    )
    assert np.cos(np.radians(means.values.item())) == pytest.approx(1)
    north, also_north, south = means.scale.palette[means.scale.to_palette_indices(np.array([1, 359, 180]))]
    assert np.abs(north - also_north).max() < 0.15 < 0.5 < np.abs(north - south).max()


def test_maps_averages_region_across_date_line():
    values = np.broadcast_to([1.0, 4, 7, 20], (1, 2, 4))
    forecast = make_forecast(values, ("lat", "lon"), lat=[-45, -35], lon=[165, 175, 185, 195])
    figure = plot.maps(forecast, regions=make_box_feature("seam", 170, -50, -170, -30))
    assert has_value_color(figure, 172, -48, 5.5, panel=1)
    assert has_value_color(figure, 188, -32, 5.5, panel=1)
    assert get_pixel_color(figure, 195, -40, panel=1).min() == 1


@pytest.fixture
def sloped_forecast():
    lat, lon = np.random.default_rng(0).uniform([-5, -140], [5, -130], (40, 2)).T
    coords = {"station": [f"s{n}" for n in range(40)], "lat": ("station", lat), "lon": ("station", lon)}
    return make_forecast(np.stack([lat, -lat]) + 0.25, ("station",), **coords)


def test_kriged_map_follows_slope_and_ends_near_stations(sloped_forecast):
    figure = plot.maps(sloped_forecast, kriged=True, leads=1)
    assert has_value_color(figure, -135, 2, 2.25, panel=1)
    assert has_value_color(figure, -134, -3, -2.75, panel=1)
    assert get_pixel_color(figure, -140.8, 5.8, panel=1).min() == 1


@pytest.mark.parametrize("layout", ["stations", "coarse", "finer than the pixels"])
def test_animation_frame_matches_matplotlib_rendering(layout, sloped_forecast):
    side = 300 if layout == "finer than the pixels" else 6
    waves = np.sin(np.arange(2)[:, None, None] + np.add.outer(np.linspace(0, 3, side), np.linspace(0, 5, side)))
    plot_data = ForecastPlotData.from_forecast(
        sloped_forecast if layout == "stations" else make_forecast(waves, ("y", "x")), None, None
    )
    layers = MapLayerSet.from_plot_data(
        plot_data, make_box_feature("half", -141, -6, -135, 6) if layout == "stations" else None
    )
    panels = layers.build_forecast_panels(plot_data, kriged=layout == "stations")
    animation = MapAnimation.from_panels(panels, 50)
    actual = Image.alpha_composite(list(animation.iter_frames())[1].convert("RGBA"), animation.overlay)
    figure, _ = draw_maps([[replace(panel, values=panel.values[1:]) for panel in panels]])
    figure.set_dpi(50)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    assert np.mean(np.abs(np.asarray(actual, float) - np.asarray(canvas.buffer_rgba())).max(axis=-1) > 40) < 0.015


def test_fan_draws_requested_location_and_quantiles():
    data = make_temperature(300)
    forecast = fc.fit(data, "linear", history=4, horizon=3).predict(data, quantiles=[0.1, 0.5, 0.9])
    (axis,) = plot.fan(forecast, data, at=[(54.81, 359.86)]).axes
    expected = forecast.isel(lat=2, lon=1)
    np.testing.assert_array_equal(axis.lines[0].get_ydata()[:24], data["t2m"][-24:, 2, 1])
    np.testing.assert_array_equal(axis.lines[1].get_xydata(), np.c_[[1, 2, 3], expected["t2m"]])
    band = axis.collections[0].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == (expected["t2m_quantile"].min(), expected["t2m_quantile"].max())


def test_fan_resolves_locations_and_rejects_invalid_ones(sloped_forecast):
    numbered = sloped_forecast.assign_coords(station=np.arange(100, 140))
    location = float(sloped_forecast["lat"][3]), float(sloped_forecast["lon"][3])
    for at, titles in [(location, ["103"]), (103, ["103"]), ([103, 105], ["103", "105"])]:
        assert [axis.get_title("left") for axis in plot.fan(numbered, at=at).axes] == titles
    with pytest.raises(DataError, match="km from the nearest"):
        plot.fan(sloped_forecast, at=[(50, 0)])
    with pytest.raises(DataError, match="no forecast at s3"):
        plot.fan(sloped_forecast.where(sloped_forecast["station"] != "s3"), at="s3")


def test_by_location_identifies_noisy_cell():
    values = np.random.default_rng(0).normal(size=(500, 4, 5))
    values[:, 0, 3] *= 5
    model = fc.fit(make_grid(values[:250]), "climatology", history=2, horizon=1)
    rmse = plot.by_location(model, make_grid(values)).axes[0].collections[0].get_array()
    assert rmse[-1, 3] == pytest.approx(5, rel=0.15)
    assert np.median(rmse.data) == pytest.approx(1, rel=0.1)
    observed = plot.calibration(model, make_grid(values)).axes[0].lines[1].get_xydata()
    np.testing.assert_allclose(*observed.T, atol=0.05)


def test_score_residual_and_gif_plots_render(tmp_path):
    data = make_temperature()
    result = fc.forecast(data.isel(time=slice(-3)), "star", history=4, horizon=3)
    drawn = [line.get_ydata() for line in plot.by_lead(result, score="mae").axes[0].lines if line.get_linewidth() > 2]
    np.testing.assert_array_equal(drawn, [result.scores.by_lead["mae"]["t2m", "star"]])
    assert [axis.get_title() for axis in plot.skill(result, reference="var").axes] == ["Against var"]
    assert plot.residuals(result.model, data)._repr_png_().startswith(b"\x89PNG")
    plot.gif(result, tmp_path / "a.gif", data)
    with Image.open(tmp_path / "a.gif") as gif:
        assert gif.n_frames == 3


def test_plot_functions_reject_invalid_arguments(sloped_forecast):
    for call, error, message in [
        (lambda: plot.maps(make_temperature()), DataError, "not a single forecast"),
        (lambda: plot.maps("out.nc"), OptionError, "no forecast to plot"),
        (lambda: plot.maps(sloped_forecast, target="t2"), OptionError, "Did you mean 't2m'"),
        (lambda: plot.maps(sloped_forecast, leads=[0]), OptionError, "from 1 to 2"),
        (lambda: plot.maps(sloped_forecast.isel(station=slice(3)), kriged=True), DataError, "needs 5 stations"),
        (lambda: plot.maps(sloped_forecast.drop_vars(["lat", "lon"])), DataError, "A map needs"),
        (lambda: plot.fan(sloped_forecast, at="s99"), OptionError, "no station"),
        (lambda: plot.by_lead(sloped_forecast), OptionError, "no scores"),
        (lambda: plot.training(fit_quickly(make_temperature(), "linear")), OptionError, "no network"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_plots_preserve_matplotlib_state():
    script = (
        "import sys, matplotlib, numpy as np, fieldcast as fc; from fieldcast.api import plot as plots\n"
        "before = list(dict.items(matplotlib.rcParams))\n"
        "result = fc.forecast(np.arange(240.0).reshape(20, 3, 4), 'persistence', holdout=0)\n"
        "plots.maps(result)._repr_png_(), plots.fan(result)._repr_png_()\n"
        "assert before == list(dict.items(matplotlib.rcParams)) and 'matplotlib.pyplot' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)

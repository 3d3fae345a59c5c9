"""GeoTIFF, HDF5, NumPy, video and image files."""

import sys
from pathlib import Path

import av
import h5py
import numpy as np
import pandas as pd
import pytest
import rasterio
from PIL import Image

import fieldcast as fc
from fieldcast.io.grids import filename_parsing, lazy

VALUES = np.arange(60, dtype="int16").reshape(3, 4, 5)
DAYS = pd.date_range("2020-01-30", periods=3)


def write_tiff(path, values, crs="EPSG:32633", nodata=None, **properties):
    path.parent.mkdir(exist_ok=True, parents=True)
    values = values.reshape(-1, *values.shape[-2:])
    count, height, width = values.shape
    transform = rasterio.Affine(2, 0, 10, 0, -2, 50)
    with rasterio.open(path, "w", "GTiff", width, height, count, crs, transform, values.dtype, nodata) as file:
        file.write(values)
        for name, value in properties.items():
            setattr(file, name, value)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("MOD13Q1.A2020033.h12v10.061.2020335030345", "2020-02-02"),
        ("MOD13Q1.061__250m_16_days_NDVI_doy2020033_aid0001", "2020-02-02"),
        ("chirps-v2.0.2020.02.03", "2020-02-03"),
        ("chirps-v2.0.2020.02", "2020-02-01"),
        ("S2A_MSIL2A_20200203T101031_N0214", "2020-02-03T10:10:31"),
        ("LC08_L2SP_190024_20200203_20200823_02_T1", "2020-02-03"),
        ("3B-HHR.MS.MRG.3IMERG.20200203-S003000-E005959", "2020-02-03T00:30"),
        ("ndvi_20200203_10m", "2020-02-03"),
        ("rain_2020-02-03_0615", "2020-02-03T06:15"),
        ("rain2020020306", "2020-02-03T06"),
        ("rain_202002", "2020-02-01"),
        ("rain_3Feb2020", "2020-02-03"),
        ("rain_13-02-2020", "2020-02-13"),
        ("frame_002020", None),
        ("landcover_2020", None),
    ],
)
def test_parse_dates_recognizes_file_name_patterns(name, expected):
    assert filename_parsing.parse_dates([name])[0].time == (expected and np.datetime64(expected))


def test_geotiffs_are_unpacked_and_georeferenced(tmp_path):
    for day, values in zip(DAYS, VALUES, strict=True):
        write_tiff(tmp_path / f"ndvi.A{day:%Y%j}.tif", values, nodata=7, scales=[0.5], offsets=[1], units=["mm"])
    result = fc.read(tmp_path)["ndvi"]
    assert result.chunks
    np.testing.assert_array_equal(result, np.where(VALUES == 7, np.nan, VALUES / 2 + 1))
    np.testing.assert_array_equal(result["time"], DAYS)
    np.testing.assert_array_equal(result["y"], [49, 47, 45, 43])
    assert (result["x"][0], result.attrs["units"]) == (11, "mm")
    assert rasterio.CRS.from_wkt(result["spatial_ref"].attrs["crs_wkt"]).to_epsg() == 32633


@pytest.mark.parametrize("layout", ["{name}_{day:%Y%m%d}", "{name}/{day:%Y-%m-%d}", "{day:%Y/%m/%d}/{name}"])
def test_geotiffs_split_by_variable_and_date(tmp_path, layout):
    for day, values in zip(DAYS, VALUES, strict=True):
        for name, sign in (("red", 1), ("nir", -1)):
            write_tiff(tmp_path / f"{layout.format(name=name, day=day)}.tif", sign * values, "EPSG:4326")
    write_tiff(tmp_path / "height.tif", VALUES[0], "EPSG:4326")
    result = fc.read(tmp_path)
    np.testing.assert_array_equal(result["time"], DAYS)
    np.testing.assert_array_equal([result["red"], -result["nir"]], [VALUES, VALUES])
    assert (result["height"].dims, result["y"].attrs["units"]) == (("y", "x"), "degrees_north")


@pytest.mark.parametrize(
    ("descriptions", "expected"), [(["red", "nir"], ["red", "nir"]), (["", ""], ["band_1", "band_2"])]
)
def test_geotiff_bands_become_variables(tmp_path, descriptions, expected):
    for year, values in enumerate(VALUES, 2000):
        write_tiff(tmp_path / f"scene_{year}.tif", np.stack([values, -values]), descriptions=descriptions)
    result = fc.read(tmp_path, start="1990-01-01", step="1h")
    assert (list(result.data_vars), list(result["time"].dt.year)) == (expected, [2000, 2001, 2002])
    np.testing.assert_array_equal(result[expected[1]], -VALUES)


@pytest.mark.parametrize("date_format", ["%Y-%m-%d", "X%Y.%m.%d", "rain_%Y%m%d", ""])
def test_geotiff_bands_become_time_steps(tmp_path, date_format):
    write_tiff(tmp_path / "rain.tif", VALUES, descriptions=[day.strftime(date_format) for day in DAYS])
    result = fc.read(tmp_path, **({} if date_format else {"start": DAYS[0], "step": "1D"}))
    np.testing.assert_array_equal(result["time"], DAYS)
    np.testing.assert_array_equal(result["rain"], VALUES)


def test_ambiguous_file_dates_require_date_pattern(tmp_path):
    for day in (1, 2):
        write_tiff(tmp_path / f"0{day}-03-2020.tif", VALUES[day])
    with pytest.raises(fc.FieldcastError, match="date_pattern"):
        fc.read(tmp_path)
    assert list(fc.read(tmp_path, date_pattern="%d-%m-%Y")["time"].dt.day) == [1, 2]


def test_geotiffs_reject_mixed_projections(tmp_path):
    for day in (1, 2):
        write_tiff(tmp_path / f"2020010{day}.tif", VALUES[day], f"EPSG:3263{day}")
    with pytest.raises(fc.FieldcastError, match="different spatial_ref"):
        fc.read(tmp_path)


def test_missing_library_error_names_extra(tmp_path, monkeypatch):
    write_tiff(tmp_path / "a.tif", VALUES)
    monkeypatch.setitem(sys.modules, "rasterio", None)
    with pytest.raises(fc.FieldcastError, match=r"(?s)extra `geotiff`.*pip install"):
        fc.read(tmp_path)


def write_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file[f"group/{name}"] = values


WRITERS = {"a.h5": write_hdf5, "a.npz": np.savez, "b.npz": np.savez_compressed}


@pytest.mark.parametrize("name", WRITERS)
def test_read_named_arrays_with_coordinates(tmp_path, name, caplog):
    days = DAYS.strftime("%Y-%m-%d").to_numpy("S10")
    WRITERS[name](tmp_path / name, rain=VALUES, height=VALUES[0], date=days, lat=np.arange(4.0), odd=np.ones(9))
    result = fc.read(tmp_path)
    np.testing.assert_array_equal(result["rain"], VALUES)
    np.testing.assert_array_equal(result["time"], DAYS)
    assert (result["height"].dims, result["lat"].dims) == (("y", "x"), ("y",))
    assert "Skipped odd" in caplog.text


@pytest.mark.parametrize("order", ["C", "F"])
def test_read_clips_in_any_axis_order(tmp_path, order):
    clips = np.arange(720, dtype=">f4").reshape(2, 3, 4, 5, 6)
    np.save(tmp_path / "clips.npy", clips.transpose(1, 0, 3, 4, 2).copy(order))
    with pytest.raises(fc.FieldcastError, match="`axes`"):
        fc.read(tmp_path)
    result = fc.read(tmp_path, axes="time,sample,y,x,channel")["value"]
    assert result.dims == ("sample", "time", "channel", "y", "x")
    np.testing.assert_array_equal(result, clips)


@pytest.mark.parametrize("shape", [(4, 5), (1, 4, 5)])
def test_numbered_arrays_are_concatenated(tmp_path, shape):
    for number, values in enumerate(VALUES, 9):
        np.save(tmp_path / f"part{number}.npy", values.reshape(shape))
    result = fc.read(tmp_path, start="2020-01-30", step="1 day")
    np.testing.assert_array_equal(result["value"], VALUES)
    np.testing.assert_array_equal(result["time"], DAYS)


def test_arrays_named_after_variables_remain_separate(tmp_path):
    for name in ("u10", "u100"):
        np.save(tmp_path / name, VALUES)
    assert list(fc.read(tmp_path).data_vars) == ["u10", "u100"]


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_read_rejects_pickled_arrays(tmp_path, save):
    save(tmp_path / "a", np.full((2, 2, 2), Path()))
    with pytest.raises(fc.FieldcastError, match="pickled"):
        fc.read(tmp_path)


@pytest.mark.parametrize(("shape", "message"), [((10**7,) * 3, "exceeds the limit"), ((9, 9, 9), "shorter")])
def test_npy_rejects_oversized_or_truncated_array(tmp_path, shape, message):
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    with pytest.raises(fc.FieldcastError, match=message):
        fc.read(tmp_path)


def test_read_calibrates_knmi_radar(tmp_path):
    for day, values in zip(DAYS, VALUES, strict=True):
        with h5py.File(tmp_path / f"RAD_NL25_{day:%Y%m%d%H%M}.h5", "w") as file:
            file["image1/image_data"] = values
            file["image1"].attrs["image_geo_parameter"] = np.bytes_("REFLECTIVITY_[DBZ]")
            calibration = {"calibration_formulas": np.bytes_("GEO = 0.5 * PV + -32"), "calibration_missing_data": [7]}
            file.create_group("image1/calibration").attrs.update(calibration)
    result = fc.read(tmp_path)["reflectivity"]
    np.testing.assert_array_equal(result, np.where(VALUES == 7, np.nan, VALUES / 2 - 32))
    np.testing.assert_array_equal(result["time"], DAYS)
    assert result.attrs["units"] == "dBZ"


def test_read_calibrates_odim_radar(tmp_path):
    for index, (day, values) in enumerate(zip(DAYS, VALUES, strict=True)):
        with h5py.File(tmp_path / f"{index}.hdf", "w") as file:
            file["dataset1/data1/data"] = values
            file.create_group("what").attrs.update(object="COMP", date=f"{day:%Y%m%d}", time="000000")
            file.create_group("dataset1/what").attrs.update(quantity="RATE", gain=2, offset=1, nodata=7, undetect=0)
    result = fc.read(tmp_path)["RATE"]
    np.testing.assert_array_equal(result, np.select([VALUES == 7, VALUES == 0], [np.nan, 0], 2 * VALUES + 1))
    np.testing.assert_array_equal(result["time"], DAYS)


def write_video(path, count=30):
    with av.open(path, "w") as file:
        stream = file.add_stream("mpeg4", rate=25, width=32, height=16, options={"g": "8", "bf": "2"})
        for index in range(count):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((16, 32, 3), 8 * index, "uint8"))))
        file.mux(stream.encode())
    with av.open(path) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]).transpose(0, 3, 1, 2)


@pytest.mark.parametrize("suffix", [".mp4", ".avi", ".mkv"])
def test_chunked_video_matches_sequential_decode(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(lazy, "BLOCK_BYTES", 7 * 16 * 32 * 3)
    expected = write_video(tmp_path / f"a{suffix}")
    result = fc.read(tmp_path)["value"]
    assert (result.dims, len(result.chunks[0])) == (("time", "channel", "y", "x"), 5)
    np.testing.assert_array_equal(result, expected)
    np.testing.assert_array_equal(result["time"], range(30))


def test_multiple_videos_become_clips(tmp_path):
    expected = [write_video(tmp_path / name, 5) for name in ("a.mp4", "b.mp4")]
    np.testing.assert_array_equal(fc.read(tmp_path)["value"], expected)
    write_video(tmp_path / "c.mp4", 6)
    with pytest.raises(fc.FieldcastError, match=r"c\.mp4 are clips of different shapes"):
        fc.read(tmp_path)


def test_image_directories_become_clips_in_natural_order(tmp_path):
    clips = np.random.default_rng(0).integers(0, 255, (2, 11, 4, 5, 3), "uint8")
    for name, clip in zip("ab", clips, strict=True):
        (tmp_path / name).mkdir()
        for index, frame in enumerate(clip):
            Image.fromarray(frame).save(tmp_path / name / f"frame{index}.png")
    np.testing.assert_array_equal(fc.read(tmp_path)["value"], clips.transpose(0, 1, 4, 2, 3))
    np.testing.assert_array_equal(fc.read(tmp_path / "b")["value"], clips[1].transpose(0, 3, 1, 2))


def test_dated_grayscale_images_preserve_bit_depth(tmp_path):
    values = VALUES.astype("uint16") * 1000
    for day, frame in zip(DAYS, values, strict=True):
        Image.fromarray(frame).save(tmp_path / f"{day:%Y%m%d}.png")
    result = fc.read(tmp_path)
    np.testing.assert_array_equal(result["value"], values)
    np.testing.assert_array_equal(result["time"], DAYS)


def test_other_numbers_in_dated_names_do_not_split_a_series(tmp_path):
    for index, (day, values) in enumerate(zip(DAYS, VALUES, strict=True)):
        write_tiff(tmp_path / f"rain_{index:03}_{day:%Y%m%d}.tif", values)
    np.testing.assert_array_equal(fc.read(tmp_path)["rain"], VALUES)


def test_read_rejects_multi_page_tiff(tmp_path):
    first, *rest = (Image.fromarray(values.astype("uint8")) for values in VALUES)
    first.save(tmp_path / "a.tif", save_all=True, append_images=rest)
    with pytest.raises(fc.FieldcastError, match="3 pages"):
        fc.read(tmp_path)

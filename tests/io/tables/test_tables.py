"""Inference of the roles of table rows and columns."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import fieldcast as fc

NAN = np.nan
WIDE = "date,B,007\n2020-01-01,1,2\n2020-01-02,3,\n"
STATIONS = "id,name,latitude,longitude,elevation (m)\n7,Aach,47.5,8.5,400\nB,Bonn,50.7,7.1,60\nC,Celle,52.6,10,40\n"
POWER = """-BEGIN HEADER-
NASA/POWER Source Native Resolution Data
Dates (month/day/year): 01/01/2020 through 12/31/2020 in LST
Location: Latitude  {lat}   Longitude -70.25
Elevation from MERRA-2: Average for 0.5 x 0.625 degree lat/lon region = 221.5 meters
The value for missing source data that cannot be computed or is outside of the sources availability range: -999
Parameter(s):
T2M     MERRA-2 Temperature (Dry Bulb) at 2 Meters (C)
-END HEADER-
"""
MONTHS = "JAN,FEB,MAR,APR,MAY,JUN,JUL,AUG,SEP,OCT,NOV,DEC"


@pytest.fixture
def read(tmp_path):
    """Return a function that writes each text to `<name>.csv` and reads the directory."""

    def read(options=None, **texts):
        for stem, text in texts.items():
            (tmp_path / f"{stem}.csv").write_text(text)
        return fc.read(tmp_path, **(options or {}))

    return read


def assert_times(data, *times):
    assert_array_equal(data["time"], np.array(times, "M8[ns]"))


def test_wide_table_uses_station_table_in_directory(read, caplog):
    data = read(values=WIDE, stations=STATIONS)
    assert data["value"].dims == ("time", "station")
    assert list(data["station"].values) == ["B", "007"]
    assert_array_equal(data["value"], [[1, 2], [3, NAN]])
    assert_array_equal(data.coords["lat"], [50.7, 47.5])
    assert_array_equal(data.data_vars["elevation"], [60, 400])
    assert data["elevation"].attrs == {"units": "m"}
    assert "skipped name" in caplog.text


def test_skipped_column_is_reported_once_for_all_files(read, caplog):
    text = "date,rain,flag\n2020-01-01,1,ok\n2020-01-02,3,bad\n"
    read(a=text, b=text, c=text, d=text.replace("flag", "remark"))
    shared_warning, distinct_warning = caplog.messages
    assert shared_warning.endswith("a.csv and 2 more: skipped flag (not numbers).")
    assert distinct_warning.endswith("d.csv: skipped remark (not numbers).")


def test_stations_may_be_a_dataframe_indexed_by_station(read):
    stations = pd.DataFrame({"x": [5e5, 6e5], "y": [1e6, 2e6]}, index=["007", "B"])
    assert_array_equal(read({"stations": stations}, values=WIDE).coords["x"], [6e5, 5e5])


def test_long_table_reads_coordinates(read, caplog):
    data = read(
        t="site,obs_date,lat,lon,alt,T (K),flag\n10,2020-01-02,1,2,30,280,ok\n9,2020-01-01,3,4,50,281,ok\n"
        "10,2020-01-01,1,2,30,282,bad\n10,2020-01-01,1,2,30,282.0,bad\n"
    )
    assert list(data["station"].values) == ["9", "10"]
    assert_array_equal(data["T"], [[281, 282], [NAN, 280]])
    assert data["T"].attrs == {"units": "K"}
    assert_array_equal(data["lon"], [4, 2])
    assert_array_equal(data["alt"], [50, 30])
    assert "skipped flag" in caplog.text


def test_the_only_text_column_names_the_stations_of_repeated_times(read):
    assert list(read(t="date,lake,v\n2020-01-01,NA,1\n2020-01-01,Erie,2\n")["station"].values) == ["Erie", "NA"]


def test_wide_files_merge_as_variables_or_concatenate_in_time(read):
    later = "date,007,B\n2020-01-03,6,5\n2020-01-04,8,7\n"
    assert_array_equal(read(rain_2020=WIDE, rain_2021=later)["value"], [[1, 2], [3, NAN], [5, 6], [7, 8]])
    data = read(wind=WIDE.replace("3,", "9,"))
    assert_array_equal(data["rain"][:, 0], [1, 3, 5, 7])
    assert_array_equal(data["wind"][:, 0], [1, 9, NAN, NAN])


def test_element_rows_pivot_with_one_file_per_station(read, caplog):
    head = "date,attr,value,flag,taken\n"
    data = read(US1=head + "20140101,TMAX,133,W,2400\n20140101,TMIN,50,W,2400\n", US2=head + "20140102,TMAX,6,,\n")
    assert list(data["station"].values) == ["US1", "US2"]
    assert_array_equal(data["TMAX"], [[133, NAN], [NAN, 6]])
    assert_array_equal(data["TMIN"], [[50, NAN], [NAN, NAN]])
    assert "skipped taken" in caplog.text


def test_units_column_sets_attributes(read):
    data = read(t="date,site,parameter,value,unit\n2020-01-01,A,o3,1,ppb\n2020-01-01,A,pm10,2,ug/m3\n")
    assert [data[name].attrs["units"] for name in ("o3", "pm10")] == ["ppb", "ug/m3"]


def test_files_of_the_same_quantities_and_times_are_stations(read):
    data = read(B="date,tmax,q\n2020-01-01,1,2\n", C="date,tmax,q\n2020-01-01,3,4\n", stations=STATIONS)
    assert_array_equal(data["q"], [[2, 4]])
    assert_array_equal(data["lon"], [7.1, 10])


@pytest.mark.parametrize(
    ("header", "options", "variables"),
    [
        ("enso", {}, ["enso"]),
        ("nino34,other", {}, ["nino34", "other"]),
        ("a (K),b (mm)", {}, ["a", "b"]),
        ("a,b", {"columns_are": "variables"}, ["a", "b"]),
    ],
)
def test_table_without_location_becomes_series(read, header, options, variables):
    data = read(options, t=f"time,{header}\n2020-01{',1' * len(variables)}\n2020-02{',2' * len(variables)}\n")
    assert dict(data.sizes) == {"time": 2}
    assert list(data) == variables


def test_series_merges_with_station_data(read):
    data = read(values=WIDE, stations=STATIONS, index="date,enso\n2020-01-01,0.5\n2020-01-02,0.6\n")
    assert data["enso"].dims == ("time",)
    assert data["value"].shape == (2, 2)


@pytest.mark.parametrize(
    ("columns", "cells", "time"),
    [
        ("YEAR,MO,DY,HR", "2020,2,29,23", "2020-02-29T23"),
        ("year,month,day,hour,minute", "2020,2,29,24,30", "2020-03-01T00:30"),
        ("#YY,MM,DD,hh,mm", "2020,02,29,23,10", "2020-02-29T23:10"),
        ("Year,DOY", "2020,366", "2020-12-31"),
        ("year,doy,hour", "2020,32,630", "2020-02-01T06:30"),
        ("year,month", "2020,Sept", "2020-09"),
        ("year", "2020", "2020"),
        ("date,hour", "20200229,5", "2020-02-29T05"),
        ("Date,Time", "2020-02-29,1:30 PM", "2020-02-29T13:30"),
        ("date,year,month", "2020-02-29,2020,2", "2020-02-29"),
    ],
)
def test_date_components_are_combined(read, columns, cells, time):
    data = read(t=f"{columns},v\n{cells},1\n")
    assert_times(data, time)
    assert list(data) == ["v"]


def test_numbered_steps_are_sorted(read):
    assert_array_equal(read(t="time,A,B\n2,1,2\n1,3,4\n")["time"], [1, 2])


def test_date_columns_are_stacked(read):
    data = read(t="station,lat,lon,2020-01-01,2020-01-02,2020-01-03\nA,1,2,5,6,7\nB,3,4,8,9,\n")
    assert_array_equal(data["value"], [[5, 8], [6, 9], [7, NAN]])


def test_power_files_are_grouped_by_point(read):
    data = read(
        north=POWER.format(lat=10.5) + "YEAR,DOY,T2M\n2020,1,5\n2020,2,-999\n",
        north_later=POWER.format(lat=10.5) + "YEAR,DOY,T2M\n2020,3,6\n",
        south=POWER.format(lat=-3) + "YEAR,MO,DY,T2M\n2020,1,1,7\n",
    )
    assert list(data["station"].values) == ["north", "south"]
    assert_array_equal(data["T2M"], [[5, 7], [NAN, NAN], [6, NAN]])
    assert data["T2M"].attrs == {"long_name": "MERRA-2 Temperature (Dry Bulb) at 2 Meters", "units": "C"}
    assert_array_equal([data["lat"], data["lon"], data["elevation"]], [[10.5, -3], [-70.25] * 2, [221.5] * 2])


def test_power_month_columns_are_stacked(read, caplog):
    data = read(t=POWER.format(lat=1) + f"PARAMETER,YEAR,{MONTHS},ANN\nT2M,2020,1,2,3,4,5,6,7,8,9,10,11,-999,6\n")
    assert_array_equal(data["time"], pd.date_range("2020-01", periods=12, freq="MS"))
    assert_array_equal(data["T2M"][:, 0], [*range(1, 12), NAN])
    assert "skipped ANN" in caplog.text


def test_points_on_a_regular_grid_become_that_grid():
    cells = [(lat, lon) for lat in (3.0, 1.0, 2.0) for lon in (0.0, 0.5, 1.5) if (lat, lon) != (1, 0)]
    frame = pd.DataFrame([("2020-01-01", *cell, sum(cell)) for cell in cells], columns=["time", "lat", "lon", "sst"])
    data = fc.read(frame)
    assert data["sst"].dims == ("time", "lat", "lon")
    assert_array_equal(data["lon"], [0, 0.5, 1, 1.5])
    assert_array_equal(data["sst"][0], [[NAN, 1.5, NAN, 2.5], [2, 2.5, NAN, 3.5], [3, 3.5, NAN, 4.5]])


def test_scattered_points_are_stations(read):
    data = read(t="time,lat,lon,v\n2020-01-01,1,1,5\n2020-01-01,2,2,6\n2020-01-01,3,3,7\n")
    assert_array_equal(data["v"], [[5, 6, 7]])
    assert list(data["station"].values) == ["1.0,1.0", "2.0,2.0", "3.0,3.0"]


def test_dataframe_index_supplies_times_and_stations():
    times = pd.date_range("2020-01-01 01:00", periods=2, freq="h", tz="Europe/Paris")
    wide = pd.DataFrame({"A": [1, 2], "B": pd.array([3, None], "Int64")}, index=times)
    for frame in (wide, wide.stack().rename("value"), wide.stack().to_frame("value").swaplevel()):
        data = fc.read(frame)
        assert_times(data, "2020-01-01T00", "2020-01-01T01")
        assert_array_equal(data["value"], [[1, 3], [2, NAN]])
    assert_times(fc.read(wide.set_axis(pd.period_range("2020-01", periods=2, freq="M"))), "2020-01", "2020-02")


@given(
    st.dictionaries(
        st.tuples(st.integers(0, 6), st.sampled_from(["01", "1", "NA", "a b", "Genève"])),
        st.floats(-1e6, 1e6),
        min_size=1,
    ),
    st.randoms(use_true_random=False),
    st.sampled_from([(",", "."), (";", ","), ("\t", "."), ("|", ",")]),
)
def test_long_table_round_trips_in_any_order_and_dialect(tmp_path_factory, cells, random, dialect):
    start = pd.Timestamp("2020-01-01")
    rows = [(start + pd.Timedelta(days=day), station, value) for (day, station), value in cells.items()]
    rows += rows[:2]
    random.shuffle(rows)
    path = tmp_path_factory.mktemp("long") / "long.csv"
    pd.DataFrame(rows, columns=["date", "station", "v"]).to_csv(path, sep=dialect[0], decimal=dialect[1], index=False)
    field = fc.read(path, decimal=dialect[1])["v"]
    assert field.count() == len(cells)
    assert field.indexes["time"].is_monotonic_increasing
    assert all(field.sel(time=time, station=station) == value for time, station, value in rows)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ({"t": "date,id,v\n2020-01-01,A,1\n\n2020-01-01,A,2\n"}, r"lines 2 and 4: v at A on 2020-01-01.* 1.0 and 2.0"),
        ({"t": "date,id,lat,lon,v\n2020-01-01,A,1,1,1\n2020-01-02,A,2,1,1\n"}, "lat at A is both 1.0 and 2.0"),
        ({"a": WIDE, "b": "date,B,007\n2020-01-02,4,\n2020-01-03,5,\n"}, r"B on 2020-01-02.* 3.0 in .*a.csv, but 4.0"),
        ({"a": "date,v (K)\n2020-01-01,1\n", "b": "date,v (degC)\n2020-01-02,1\n"}, "v is in degC in .*b.csv"),
        ({"t": WIDE.replace("B", "Z"), "stations": STATIONS}, "no row for Z"),
        ({"t": WIDE, "stations": STATIONS.replace("50.7", "507")}, "line 3, column latitude: '507' is not a latitude"),
        ({"t": WIDE, "sites": STATIONS, "stations": STATIONS}, "Choose with `stations`"),
        ({"t": "date,a,b,v\n2020-01-01,p,q,1\n2020-01-01,r,s,2\n"}, "any of a, b .*\nSet `station_column`"),
        ({"t": "start,end,v\n2020-01-01,2020-01-02,1\n"}, "start, end.\nChoose with `time_column`"),
        ({"t": "year,month,day,v\n2021,2,29,1\n"}, "line 2, column day: '29' is not a day of that month"),
        ({"t": "a,b\n1,2\n"}, "no time column"),
        ({"t": "0,0,1\n0,255,7\n"}, "no time column"),
    ],
)
def test_layout_errors_name_the_cause(read, texts, message):
    with pytest.raises(fc.FieldcastError, match=message):
        read(**texts)


def test_options_override_column_detection(read):
    options = {"time_column": "END", "station_column": "b", "ignore_columns": "a, start"}
    data = read(options, t="start,end,a,b,v\n2020-01-01,2020-01-02,1,5,1\n2020-01-01,2020-01-02,2,6,2\n")
    assert_times(data, "2020-01-02")
    assert list(data) == ["v"]
    assert list(data["station"].values) == ["5", "6"]


def test_oversized_pivot_is_rejected():
    count = 40_000
    times = pd.date_range("2000", periods=count, freq="h")
    with pytest.raises(fc.FieldcastError, match="more than 1,000,000,000 values"):
        fc.read(pd.DataFrame({"time": times, "station": np.arange(count).astype(str), "v": 1.0}))


@pytest.mark.parametrize("header", ["HR,MIN,DAY", "ID,MO,YR", "X,Y,Z"])
def test_station_names_may_match_column_aliases(read, header):
    data = read(t=f"date,{header}\n2020-01-01,1.5,2,3\n2020-01-02,4,5,6\n2020-01-03,7,8,9\n")
    assert list(data["station"].values) == header.split(",")
    assert_times(data, "2020-01-01", "2020-01-02", "2020-01-03")


def test_station_table_overrides_column_aliases(read):
    data = read(t="date,LAT,LON\n2020-01-01,1,2\n", stations="code,lat,lon\nLAT,3,4\nLON,5,6\n")
    assert_array_equal(data["value"], [[1, 2]])


def test_ghcn_rows_need_no_header(read):
    data = read(t="USW00023234,20140101,TMAX,133,,,W,2400\nUSW00023234,20140102,TMAX,-5,,,W,\n")
    assert_array_equal(data["TMAX"].sel(station="USW00023234"), [133, -5])


def test_a_repeated_qualifier_takes_the_name_to_its_left(read):
    data = read(t=" YR  MON  NINO3  ANOM NINO3.4  ANOM\n1982   1  25.87  0.24  26.72  0.15\n")
    assert data["NINO3.4_ANOM"].item() == 0.15


def test_preamble_rows_supply_location(read):
    data = read(t="latitude,longitude,elevation,timezone\n-52.5,13.4,38.0,GMT\n\ntime,rain (mm)\n2020-01-01T00:00,1\n")
    assert [data[name].item() for name in ("lat", "lon", "elevation", "rain")] == [-52.5, 13.4, 38, 1]


def test_saved_forecast_among_observations_is_rejected(read):
    with pytest.raises(fc.FieldcastError, match=r"b\.csv is a forecast"):
        read(a=WIDE, b="time,station,init_time,lead_time,value\n2020-01-03,B,2020-01-02,1 days,3\n")


def test_rare_label_variants_are_merged(tmp_path, caplog):
    rows = [f"2020-01-0{day},{name},{day}" for day, name in enumerate(["Bonn", "BONN", "Bonn", "Bonn."], 1)]
    (tmp_path / "long.csv").write_text("\n".join(["date,station,t", *rows, "2020-01-01,a,7", "2020-01-01,A,8"]))
    result = fc.read(tmp_path / "long.csv")
    assert sorted(result["station"].values) == ["A", "Bonn", "a"]
    assert_array_equal(result["t"].sel(station="Bonn"), [1, 2, 3, 4])
    assert "'BONN' is read as 'Bonn'" in caplog.text

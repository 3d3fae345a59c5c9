"""One table in different file formats, encodings and CSV dialects."""

import gzip

import numpy as np
import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import fieldcast as fc
from fieldcast.core.text import convert_to_utf8

CLEAN = "date,station,temp\n2020-01-12,Zürich,1.5\n2020-01-12,007,1234.5\n2020-01-13,Zürich,-2.25\n2020-01-13,007,\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
FRAME = pd.DataFrame(
    {
        "date": pd.to_datetime(["2020-01-12"] * 2 + ["2020-01-13"] * 2),
        "station": ["Zürich", "007"] * 2,
        "temp": [1.5, 1234.5, -2.25, None],
    }
)


@pytest.fixture
def read(tmp_path):
    def read(content, name="table.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return fc.read(tmp_path / name, **options)

    return read


def assert_clean(data):
    assert_array_equal(data["time"], np.array(["2020-01-12", "2020-01-13"], "M8[ns]"))
    assert list(data["station"].values) == ["007", "Zürich"]
    assert list(data) == ["temp"]
    assert_array_equal(data["temp"], [[1234.5, 1.5], [np.nan, -2.25]])


TEXT_VARIANTS = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "windows": SEMICOLONS.replace("\n", "\r\n").encode("cp1252"),
    "unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "old mac": CLEAN.replace("\n", "\r"),
    "separate accents": CLEAN.replace("ü", "u\u0308", 1),
    "thousands points": SEMICOLONS.replace("1234", "1.234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "typographic minus": CLEAN.replace("-2.25", "\u22122.25"),
    "case": CLEAN.replace("date,station", "DATE,Station_ID"),
    "spaces": CLEAN.replace(",", " , "),
    "aligned": " " + CLEAN.replace("007,\n", "007,NA\n").replace(",", "   "),
    "titles": "Weather; all sites\nDate,2024-05-06\n\n" + CLEAN,
    "padded titles": "Weather;;\n;;\n" + SEMICOLONS,
    "comments": "# by the met office\n# " + CLEAN + "# end\n",
    "units row": CLEAN.replace("temp\n", "temp\nUTC,,degC\n"),
    "empty rows": CLEAN.replace("1.5\n", "1.5\n\n  \n,,\n") + "\n\n",
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "not available": CLEAN.replace("007,\n", "007,n/a\n"),
    "row numbers": FRAME.to_csv(),
}


@pytest.mark.parametrize("content", TEXT_VARIANTS.values(), ids=TEXT_VARIANTS)
def test_text_variants_parse_identically(read, content):
    assert_clean(read(content))


def test_gzip_parquet_and_dataframe_parse_identically(read):
    assert_clean(read(gzip.compress(CLEAN.encode()), "table.CSV.gz"))
    assert_clean(read(FRAME.set_index(["date", "station"]).to_parquet(), "table.parquet"))
    assert_clean(fc.read(FRAME.astype({"station": "category"})))


def test_workbook_reads_data_and_station_sheets(tmp_path):
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        pd.DataFrame({"About": ["Measured daily"]}).to_excel(book, sheet_name="notes", index=False)
        FRAME.to_excel(book, sheet_name="data", index=False, startrow=2, startcol=1)
        book.sheets["data"]["A1"] = "Weather"
        pd.DataFrame({"id": [7, "Zürich"], "lat": [1, 2], "lon": [3, 4]}).to_excel(book, sheet_name="b", index=False)
    data = fc.read(tmp_path / "book.xlsx")
    assert_clean(data)
    assert_array_equal(data["lon"], [3, 4])
    assert "lon" not in fc.read(tmp_path / "book.xlsx", sheet="data").coords


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("São Paulo", "cp1252"), ("Besançon", "cp1252"), ("Århus Ø", "cp1252"), ("Fië Sösâ", "utf-8"), ("北京", "utf-8")],
)
def test_encoding_is_detected(read, name, encoding):
    assert name in read(CLEAN.replace("Zürich", name).encode(encoding))["station"]


@pytest.mark.parametrize("text", ["time,→\n2020-01-01,0.5\n", "time,Zürich A\u200b\n2020-01-01,0.5\n"])
def test_short_utf8_text_is_detected_as_utf8(text):
    assert convert_to_utf8("short.csv", text.encode(), "").decode() == text


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("Αθήνα", "windows-1253"), ("Łódź", "cp1250"), ("東京", "cp932"), ("Genève", "latin-1"), ("北京", "utf-16-le")],
)
def test_encoding_option_is_applied(read, name, encoding):
    assert name in read(CLEAN.replace("Zürich", name).encode(encoding), encoding=encoding)["station"]


def test_wrong_encoding_raises_and_detected_encoding_warns(read, caplog):
    with pytest.raises(fc.FieldcastError, match="not text in utf-8"):
        read(CLEAN.encode("cp1252"), encoding="utf-8")
    read(CLEAN.encode("cp1252"))
    assert "is read as cp1252" in caplog.text


def test_workbook_error_cell_raises_unless_declared_missing(tmp_path):
    FRAME.astype({"temp": object}).fillna({"temp": "#DIV/0!"}).to_excel(path := tmp_path / "book.xlsx", index=False)
    assert openpyxl.load_workbook(path).active["C5"].data_type == "e"
    with pytest.raises(fc.FieldcastError, match="row 5, column temp: '#DIV/0!' is not a number"):
        fc.read(path)
    assert_clean(fc.read(path, missing="#DIV/0!"))


@pytest.mark.parametrize(
    ("text", "time"),
    [
        ("31/01/2024", "2024-01-31"),
        ("1/31/24 6:05 PM", "2024-01-31T18:05"),
        ("31.01.2024 06:30", "2024-01-31T06:30"),
        ("2024/1/31", "2024-01-31"),
        ("31-Jan-24", "2024-01-31"),
        ("January 31, 2024", "2024-01-31"),
        ("Jan 2024", "2024-01"),
        ("02/2024", "2024-02"),
        ("2024M02", "2024-02"),
        ("2024-Q2", "2024-04"),
        ("202402", "2024-02"),
        ("2024013106", "2024-01-31T06"),
        ("2024-01-31 24:00", "2024-02-01"),
        ("2024-01-31T06:00:00+02:00", "2024-01-31T04"),
        ("45322.25", "2024-01-31T06"),
        ("1706680800", "2024-01-31T06"),
    ],
)
def test_date_formats_are_parsed(read, text, time):
    assert_array_equal(read(f"date;v\n{text};1\n")["time"], np.array([time], "M8[ns]"))


def test_ambiguous_dates_need_dayfirst(read):
    text = "date,v\n01/02/2024,1\n01/03/2024,2\n"
    with pytest.raises(fc.FieldcastError, match=r"01/02/2024, fits both day-first and month-first.\nSet `dayfirst`"):
        read(text)
    assert list(read(text, dayfirst="true")["time"].dt.month) == [2, 3]
    assert list(read(text, dayfirst=False)["time"].dt.day) == [2, 3]


def test_an_ambiguous_comma_needs_decimal(read):
    text = "date;v\n2024-01-01;1,234\n2024-01-02;5\n"
    with pytest.raises(fc.FieldcastError, match=r"1,234 may mark decimals or thousands.\nSet `decimal`"):
        read(text)
    assert read(text, decimal=",")["v"][0] == 1.234
    assert read(text, decimal=".")["v"][0] == 1234


def test_undeclared_fill_value_is_retained_with_warning(read, caplog):
    assert read(CLEAN.replace("1.5", "-999.0"))["temp"].min() == -999
    assert "contains -999" in caplog.text
    assert_clean(read(CLEAN.replace("007,\n", "007,-999.0\n2020-01-13,007,M\n"), missing="-999,M"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\n\n" + CLEAN.replace("1.5\n", "1.5\n \n").replace("-2.25", "cold"), "line 7, column temp: 'cold' is"),
        (CLEAN.replace("2020-01-13,007", "2020-13-01,007"), "line 5, column date: '2020-13-01' is not a date"),
        (CLEAN.replace("2020-01-13,007", ",007"), "line 5, column date: an empty cell"),
        (CLEAN + "Total,,1233.75\n", "line 6, column date: 'Total'"),
        (CLEAN + "2020-01-14,00", "line 6 has 2 cells, not 3"),
        (SEMICOLONS.replace("1,5", "1.5"), "line 2, column temp: '1.5' is not a number"),
        ("date,v\n13/01/2020,1\n14/01/2020,1\n01/15/2020,1\n", "line 4, column date: '01/15/2020'"),
        ("date,v\n2020-01-01T00:00Z,1\n2020-01-01T01:00,1\n", "line 3, .* is not in a time zone"),
        ('date,v,note\n2020-01-01,1,"oh\n2020-01-02,1,\n', "line 2, column note: .* is not one cell"),
        ("date,v,v\n2020-01-01,1,2\n", "two columns called v"),
        ("date,v\n2020-01-01,1,2\n2020-01-02,1,2\n", "more columns than its header"),
        ("date,v\n", "no rows"),
        ("", "is empty"),
        ("note\n" * 600 + CLEAN, "no time column"),
        ("time" + ",a" * 100_001 + "\n", "more than 100,000 columns"),
    ],
    ids=lambda text: text[-30:],
)
def test_parse_errors_name_the_cause(read, content, message):
    with pytest.raises(fc.FieldcastError, match=message):
        read(content)


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz", "t.parquet", "t.xlsx", "t.xls"])
def test_random_bytes_are_rejected(read, name):
    with pytest.raises(fc.FieldcastError, match=name):
        read(np.random.default_rng(0).bytes(2000), name)


def test_oversized_gzip_is_rejected(read):
    with pytest.raises(fc.FieldcastError, match="bytes once unpacked"):
        read(gzip.compress(bytes(2**20)) * 100, "table.csv.gz")


def test_oversized_sheet_is_rejected(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD20000"] = "stray"
    book.save(tmp_path / "book.xlsx")
    with pytest.raises(fc.FieldcastError, match="cells in a sheet"):
        fc.read(tmp_path / "book.xlsx")


def test_decimal_option_does_not_override_unambiguous_station_table(read, tmp_path):
    (tmp_path / "stations.csv").write_text("id,lat,lon\nA,47.37,8.541\n")
    data = read("date;A\n2024-01-01;1,234\n", decimal=",", stations=str(tmp_path / "stations.csv"))
    assert (data["value"].item(), data["lon"].item()) == (1.234, 8.541)


def test_decimal_comma_is_detected_after_many_integers(read):
    data = read("date;rain\n" + "2024-01-01;0\n" * 60_000 + "2024-01-02;1,234\n2024-01-03;0,5\n")
    assert_array_equal(data["rain"], [0, 1.234, 0.5])


def test_cp1252_is_detected_after_long_ascii_prefix(read):
    text = "date,station,v\n" + "2024-01-01,A,0\n" * 60_000 + "2024-01-01,Zürich,1\n"
    assert list(read(text.encode("cp1252"))["station"].values) == ["A", "Zürich"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_a_file_of_many_blocks_keeps_its_line_numbers(read, encoding):
    text = CLEAN + "2020-01-12,007,1234.5\n" * 400_000
    assert_clean(read(text.encode(encoding)))
    with pytest.raises(fc.FieldcastError, match="line 400007, column temp: 'x'"):
        read((text + " \n2020-01-14,007,x\n").encode(encoding), "bad.csv")

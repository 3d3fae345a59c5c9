"""Aliases of column names. Each tuple is in order of preference and is matched against `normalize_name`."""

import re
import unicodedata
from functools import lru_cache

STATION_SUFFIX_PATTERN = re.compile(r"(station|site|sensor|gauge)(id|no|nr|number|code|name)$")

_QUANTITY = re.compile(
    r"(air|mean|min|max|avg)?(temp(erature)?|precip(itation)?|rain(fall)?|humidity|pressure|wind(speed)?|radiation)"
    r"(mean|min|max|avg)?|t(min|max|avg|mean|2m)|prcp|rh|sst|pm25|pm10|no2|o3|nino\d+|soi|nao|anom(aly)?"
)
_WITH_UNITS = re.compile(r"(.+?)\s*[(\[]([^()\[\]]+)[)\]]")


def _split_words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


TIME = _split_words(
    "time date datetime timestamp validtime timeutc dateutc datetimeutc datum fecha tanggal zeit ds yyyymmdd"
)
YEAR = _split_words("year yr yyyy yy jahr ano annee tahun")
MONTH = _split_words("month mo mon mm monat mes mois bulan")
DAY = _split_words("day dy dd dayofmonth tag dia jour")
DAY_OF_YEAR = _split_words("doy dayofyear yday jday julianday")
HOUR = _split_words("hour hr hh hhmm stunde hora heure uhrzeit")
MINUTE = _split_words("minute mn mi min")
SECOND = _split_words("second sec ss")
DATE_PARTS = {"year": YEAR, "month": MONTH, "day": DAY, "day_of_year": DAY_OF_YEAR, "hour": HOUR, "minute": MINUTE}
MONTHS = _split_words("january february march april may june july august september october november december")

STATION = _split_words(
    "station stationid stationsid stationcode stationno stationnumber stn stnid staid site siteid sitecode siteno "
    "sensor sensorid gauge gaugeid locationid uniqueid id code stationname sitename location estacion city name region"
)
LATITUDE = _split_words("lat latitude latdeg latdd latitudedeg decimallatitude stationlat latitud breite")
LONGITUDE = _split_words("lon longitude long lng londeg londd longitudedeg decimallongitude stationlon longitud lange")
X = _split_words("x easting")
Y = _split_words("y northing")
ELEVATION = _split_words("elevation elev altitude alt elevationm altitudem")
ELEMENT = _split_words("element attr parameter param variable datatype pollutant indicator")
VALUE = _split_words("value values val datavalue measurement")
UNITS = _split_words("units unit")
QUALIFIERS = _split_words("anom anomaly flag qc quality")  # these qualify the column to their left, so they may repeat


def split_units(name: str) -> tuple[str, str]:
    """Split `temp (K)` or `temp [K]` into `temp` and `K`."""
    match = _WITH_UNITS.fullmatch(name)
    return (match[1], match[2].strip()) if match else (name, "")


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Return `name` in lowercase, without units, accents and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKD", split_units(name.strip())[0]).casefold())


def is_quantity(name: str) -> bool:
    return bool(_QUANTITY.fullmatch(normalize_name(name)))


def parse_month(name: str) -> int | None:
    word = normalize_name(name)
    return next((number for number, month in enumerate(MONTHS, 1) if len(word) > 2 and month.startswith(word)), None)

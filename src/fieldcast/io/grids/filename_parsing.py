"""Parse dates, variable names and sequence numbers from file names and band descriptions."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fieldcast.core.errors import DataError

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_YEAR = r"(?P<Y>(?:1[89]|2[0-2])\d\d)"
_MONTH_NAME = rf"(?P<b>{'|'.join(_MONTHS)})(?:uary|ruary|ch|il|e|y|ust|tember|ober|ember)?"
_SEPARATOR = r"[-_. /]"
_MINUTES = r"(?:[-_:.h]?(?P<M>[0-5]\d)(?:[-_:.]?(?P<S>[0-5]\d))?)?"
_TIME_OF_DAY = rf"(?:(?:[-_. T]|-S)?(?P<H>[01]\d|2[0-3]){_MINUTES}(?:z|h|utc)?(?![a-z]))?"
_DIRECTIVE_PATTERNS = {"Y": r"\d{4}", "j": r"\d{3}", "b": "[a-z]{3}"}
_DATE_PATTERNS = (
    rf"{_YEAR}(?P<m>\d\d)(?P<d>\d\d){_TIME_OF_DAY}",
    rf"{_YEAR}{_SEPARATOR}(?P<m>\d\d?){_SEPARATOR}(?P<d>\d\d?){_TIME_OF_DAY}",
    rf"(?:(?<![a-z])(?:A|doy))?{_YEAR}(?:{_SEPARATOR}|_?doy)?(?P<j>\d{{3}})(?![a-z])(?:\.(?P<H>[0-2]\d)(?P<M>[0-5]\d))?",
    rf"(?:(?P<d>\d\d?){_SEPARATOR}?|(?<![a-z])){_MONTH_NAME}{_SEPARATOR}?{_YEAR}",
    rf"{_YEAR}{_SEPARATOR}?{_MONTH_NAME}(?![a-z])(?:{_SEPARATOR}?(?P<d>\d\d?))?",
)
_DAY_FIRST = rf"(?P<d>\d\d)[-_./]?(?P<m>\d\d)[-_./]?{_YEAR}{_TIME_OF_DAY}"
_MONTH_FIRST = rf"(?P<m>\d\d)[-_./]?(?P<d>\d\d)[-_./]?{_YEAR}{_TIME_OF_DAY}"
_MONTHLY = (rf"{_YEAR}[-_./m]?(?P<m>\d\d)", rf"{_YEAR}[-_./](?P<m>\d)(?![a-z])", rf"(?P<m>\d\d)[-_./]{_YEAR}")


class ParsedFilename(NamedTuple):
    """The date found in a name, if any, and the rest of the name."""

    time: np.datetime64 | None
    remainder: str
    """The text without its date."""


def get_natural_sort_key(path: Path) -> list[str | int]:
    """Return a sort key that orders frame2 before frame10."""
    return [int(token) if index % 2 else token for index, token in enumerate(re.split(r"(\d+)", str(path)))]


def get_stem(path: Path) -> str:
    return re.sub(r"\.[A-Za-z]\w{0,4}$", "", path.name)


def parse_dates(
    texts: Sequence[str], pattern: str | None = None, *, allow_year_only: bool = True
) -> list[ParsedFilename]:
    """Parse the date in each of `texts`. Ambiguous forms, such as 01-02-2020 or a year alone, are resolved jointly."""
    parsed_names = [ParsedFilename(None, text) for text in texts]

    def match_pattern(date_regex: str) -> dict[int, ParsedFilename]:
        regex = re.compile(rf"(?<!\d)(?:{date_regex})(?!\d)", re.IGNORECASE)
        matches = {
            index: _find_first_date(regex, text) for index, text in enumerate(texts) if parsed_names[index].time is None
        }
        return {index: match for index, match in matches.items() if match}

    def store_matches(matches: dict[int, ParsedFilename]) -> None:
        for index, match in matches.items():
            parsed_names[index] = match

    if pattern:
        store_matches(match_pattern(re.sub("%(.)", lambda code: _build_directive_regex(code[1]), re.escape(pattern))))
    for date_regex in _DATE_PATTERNS:
        store_matches(match_pattern(date_regex))
    day_first, month_first = match_pattern(_DAY_FIRST), match_pattern(_MONTH_FIRST)
    if len(day_first) == len(month_first) and day_first != month_first:
        raise DataError(
            f"The date in {texts[next(iter(day_first))]!r} could have its day or its month first.\n"
            "Specify the order with `date_pattern`, such as %d-%m-%Y."
        )
    store_matches(max(day_first, month_first, key=len))
    for date_regex in _MONTHLY:
        store_matches(match_pattern(date_regex))
    if allow_year_only:
        matches = match_pattern(_YEAR)
        counts = Counter(match.remainder for match in matches.values())
        numbered_stems = {re.sub(r"\d+", "", text) for index, text in enumerate(texts) if index not in matches}
        store_matches(
            {
                index: match
                for index, match in matches.items()
                if counts[match.remainder] > 1 and re.sub(r"\d+", "", texts[index]) not in numbered_stems
            }
        )
    return parsed_names


def parse_file_dates(
    paths: Sequence[Path], pattern: str | None, *, allow_year_only: bool = True
) -> list[ParsedFilename]:
    """Parse the date of each file. Identical undated names, as in 2020/01/31/ndvi.tif, use their directories."""
    parsed_names = parse_dates([get_stem(path) for path in paths], pattern, allow_year_only=allow_year_only)
    counts = Counter(path.name for path in paths)
    duplicate_indices = [
        index for index, path in enumerate(paths) if parsed_names[index].time is None and counts[path.name] > 1
    ]
    for depth in (1, 2, 3):
        parsed_directories = parse_dates(
            ["/".join(paths[index].parent.parts[-depth:]) for index in duplicate_indices],
            pattern,
            allow_year_only=allow_year_only,
        )
        directory_times = {parsed_directory.time for parsed_directory in parsed_directories}
        if len(directory_times) > len({parsed_names[index].time for index in duplicate_indices}):
            for index, parsed_directory in zip(duplicate_indices, parsed_directories, strict=True):
                parsed_names[index] = ParsedFilename(parsed_directory.time, parsed_names[index].remainder)
    return parsed_names


def infer_variable_names(parsed_names: Sequence[ParsedFilename]) -> list[str]:
    """Return each file's variable name: its name without the parts that change between time steps."""
    names = [_to_identifier(re.sub(r"[A-Za-z]?\d{6,}", "", parsed.remainder)) for parsed in parsed_names]
    counters: dict[str, dict[int, int]] = defaultdict(dict)
    for index, parsed in enumerate(parsed_names):
        if parsed.time is None and (match := re.fullmatch(r"(.*?)(\d+)(\D*)", parsed.remainder)):
            counters[_to_identifier(f"{match[1]}_{match[3]}")][index] = int(match[2])
    # Dated files that also differ in other numbers are one series, unless they share dates (u10 and u100).
    groups = defaultdict(list)
    for index, parsed in enumerate(parsed_names):
        if parsed.time is not None:
            groups[re.sub(r"\d+", "", names[index])].append(index)
    for group in groups.values():
        if len({parsed_names[index].time for index in group}) == len(group):
            common = set.intersection(*(set(names[index].split("_")) for index in group))
            name = "_".join(word for word in names[group[0]].split("_") if word in common)
            for index in group:
                names[index] = name
    for name, numbers in counters.items():
        gaps = np.diff(sorted(set(numbers.values())))
        if len(gaps) and (gaps.min() == 1 or (len(gaps) > 2 and np.ptp(gaps) == 0)):  # not u10 and u100
            for index in numbers:
                names[index] = name
    return names


def _to_identifier(text: str) -> str:
    return re.sub(r"[\W_]+", "_", text).strip("_")


def _build_directive_regex(code: str) -> str:
    return "(?P<{}>{})".format(code, _DIRECTIVE_PATTERNS.get(code, r"\d\d?"))


def _find_first_date(regex: re.Pattern[str], text: str) -> ParsedFilename | None:
    for match in regex.finditer(text):
        parts = {key: value for key, value in match.groupdict().items() if value}
        with suppress(ValueError):
            month = _MONTHS.index(parts.pop("b").lower()) + 1 if "b" in parts else int(parts.get("m", 1))
            year = int(parts["Y"]) if "Y" in parts else datetime.strptime(parts["y"], "%y").year
            hour, minute, second = (int(parts.get(key, 0)) for key in "HMS")
            time = datetime(year, month, int(parts.get("d", 1)), hour, minute, second)
            time += timedelta(days=int(parts.get("j", 1)) - 1)
            if time.year == year:
                return ParsedFilename(np.datetime64(time, "us"), f"{text[: match.start()]}_{text[match.end() :]}")
    return None

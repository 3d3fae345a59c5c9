"""The result of `explain`: labeled arrays, a text summary and a figure."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from fieldcast.attribution.location import Location, format_location
from fieldcast.core.geometry import Geometry
from fieldcast.io.paths import SuffixRule, validate_output_path
from fieldcast.io.write import write
from fieldcast.reporting.output_paths import IMAGE_EXTENSIONS
from fieldcast.runtime.atomic_write import PathLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TOP_EFFECT_COUNT = 3
_CAVEAT_THRESHOLD = 0.02


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """The result of `explain`. Effects are in the target's units, and are positive if they raise the forecast.

    Attributes
    ----------
    dataset
        All values with their coordinates, as `save` writes them to NetCDF.
    """

    dataset: xr.Dataset
    _geometry: Geometry
    _location: Location

    @property
    def attribution(self) -> xr.DataArray:
        """The effect of each input value, by variable, lag and location. Lag 1 is the last step of the data."""
        return self.dataset["attribution"]

    @property
    def by_lag(self) -> pd.Series:
        """The effects summed over variables and locations."""
        return self.dataset["by_lag"].to_series()

    @property
    def by_variable(self) -> pd.Series:
        """The effects summed over lags and locations."""
        return self.dataset["by_variable"].to_series()

    @property
    def forecast(self) -> float:
        """The value that is explained."""
        return float(self.dataset["forecast"])

    @property
    def reference_forecast(self) -> float:
        """The forecast when every input equals the reference."""
        return float(self.dataset["reference_forecast"])

    @property
    def remainder(self) -> float:
        """The forecast minus the reference forecast, minus the sum of all effects."""
        return float(self.dataset["remainder"])

    def drivers(self, count: int = 10) -> pd.DataFrame:
        """Return the `count` input values with the largest absolute effects."""
        effects = self._effects
        strongest = np.argsort(-np.abs(effects), axis=None, kind="stable")[: min(count, np.count_nonzero(effects))]
        variables, lags, locations = np.unravel_index(strongest, effects.shape)
        return pd.DataFrame(
            {
                "variable": self.dataset["variable"].values[variables],
                "lag": self.dataset["lag"].values[lags],
                "place": [format_location(location, self._geometry) for location in locations],
                "location": locations,
                "effect": effects.ravel()[strongest],
                "block": self.dataset["block"].values.ravel()[strongest],
            }
        )

    @property
    def sentences(self) -> tuple[str, ...]:
        """The text summary that the command prints."""
        attrs, change = self.dataset.attrs, self.forecast - self.reference_forecast
        opening = (
            f"{attrs['model']} forecasts {self._subject} to be {self._format_value(self.forecast, '.6g')}.",
            self._location.note,
            f"With every input at {attrs['reference']} it would be "
            f"{self._format_value(self.reference_forecast, '.6g')}, "
            f"so the inputs add {self._format_value(change)}.",
        )
        findings = self._describe_effects() if self._effects.any() else ["No input alone has any effect on it."]
        return tuple(filter(None, (*opening, *findings, *self._list_caveats(change))))

    def figure(self) -> "Figure":
        """Plot maps of the effects, and bar charts by lag and by variable."""
        from fieldcast.reporting.attributions import draw_attributions

        attrs = self.dataset.attrs
        title = (
            f"{self._subject}: {self._format_value(self.forecast, '.6g')}, "
            f"{self._format_value(self.forecast - self.reference_forecast)} from the reference forecast\n"
            f"{attrs['model']}, by {attrs['method'].replace('-', ' ')}; the reference is {attrs['reference']}"
        )
        return draw_attributions(self.attribution, self._geometry, self._location.index, title)

    def save(self, path: PathLike) -> None:
        """Write the figure as .png, .pdf or .svg, or the dataset as .nc."""
        check_explanation_output(path, self.dataset)
        if Path(path).suffix.lower() == ".nc":
            return write(self.dataset, path)
        from fieldcast.reporting.style import save_figure

        save_figure(self.figure(), path)

    def __repr__(self) -> str:
        return "\n".join(self.sentences)

    @property
    def _effects(self) -> np.ndarray:
        """The effects over (variable, lag, location), with zero for a missing input."""
        return np.nan_to_num(self.attribution.values).reshape(*self.attribution.shape[:2], -1)

    @property
    def _subject(self) -> str:
        attrs = self.dataset.attrs
        location_text = f" at {attrs['place']}" if self._geometry.shape else ""
        return f"{attrs['target']}{location_text} for {attrs['valid_time']} (lead {attrs['lead']})"

    def _format_value(self, value: float, format_spec: str = "+.3g") -> str:
        return f"{value:{format_spec}} {self.attribution.attrs.get('units', '')}".rstrip()

    def _format_largest(self, effects: pd.Series) -> str:
        largest = effects[effects != 0].sort_values(key=abs, ascending=False, kind="stable").head(_TOP_EFFECT_COUNT)
        return "; ".join(f"{name} ({self._format_value(effect)})" for name, effect in largest.items()) or "none"

    def _describe_effects(self) -> list[str]:
        drivers, local_effect = self.drivers(_TOP_EFFECT_COUNT), self._effects[..., self._location.index].sum()
        names = [
            f"{variable} at lag {lag}" + (f", {location_name}" if self._geometry.shape else "")
            for variable, lag, location_name in drivers[["variable", "lag", "place"]].to_numpy()
        ]
        sentences = [f"The strongest inputs: {self._format_largest(drivers['effect'].set_axis(names))}."]
        if self._geometry.size > 1:
            remote_effect = self._format_value(self._effects.sum() - local_effect)
            sentences.append(
                f"Inputs at this location add {self._format_value(local_effect)}, and those at all others "
                f"{remote_effect}."
            )
        known_note = "; 0 and below are known inputs" if self.by_lag.index.min() < 1 else ""
        sentences.append(
            f"By lag (1 is the last step{known_note}): {self._format_largest(self.by_lag.rename('lag {}'.format))}."
        )
        if len(self.by_variable) > 1:
            sentences.append(f"By variable: {self._format_largest(self.by_variable)}.")
        return sentences

    def _list_caveats(self, change: float) -> list[str]:
        magnitudes, caveats = np.abs(self._effects).ravel(), []
        if abs(self.remainder) > _CAVEAT_THRESHOLD * max(abs(change), magnitudes.max()):
            caveats.append(
                f"The effects leave {self._format_value(self.remainder)} unexplained. A remainder arises when inputs "
                "interact, or when many small effects are rounded."
            )
        block_total = magnitudes[self.dataset["block"].values.ravel() > 1].sum()
        if block_total > _CAVEAT_THRESHOLD * magnitudes.sum():
            caveats.append(
                f"{block_total / magnitudes.sum():.0%} of the effects were measured for blocks of values, and are "
                "spread evenly over each block. Increase `max_forecasts` for a finer resolution."
            )
        return caveats


def check_explanation_output(path: PathLike, *sources: Any) -> None:
    """Raise FileError if `Explanation.save` cannot write `path`, or `path` overlaps an input of `sources`."""
    rule = SuffixRule((*IMAGE_EXTENSIONS, ".nc"), "its extension names no format for an explanation")
    validate_output_path(path, *sources, rule=rule)

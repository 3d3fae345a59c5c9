"""Coordinates and a CF grid mapping from a raster's transform and projection."""

import re
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np
import xarray as xr

from fieldcast.io.coordinates import LATITUDE_ATTRS, LONGITUDE_ATTRS


def build_grid_mapping(projection: str) -> xr.Variable:
    """Build the scalar CF coordinate for `projection`, in WKT or PROJ syntax.

    Converting between them requires pyproj.
    """
    attrs: dict[str, Any] = {"proj4_params" if projection.startswith("+") else "crs_wkt": projection}
    if find_spec("pyproj"):
        import pyproj

        attrs = pyproj.CRS(projection).to_cf() | attrs
    return xr.Variable((), 0, attrs)


def convert_radii_to_meters(projection: str) -> str:
    """Convert the Earth's radii in a PROJ string from kilometers, as KNMI often gives them, to meters."""
    return re.sub(
        r"(\+[ab]=)(\d{4}(?:\.\d*)?)(?!\S)", lambda match: f"{match[1]}{1000 * float(match[2]):.1f}", projection
    )


@dataclass(frozen=True)
class Georeference:
    """The affine transform and projection of a raster.

    `transform` maps a column and row to the corner of the cell: x = a col + b row + c, y = d col + e row + f.
    """

    transform: tuple[float, ...]
    projection: str | None
    units: str | None = "m"
    """Units of x and y. "degrees" marks them as longitude and latitude."""

    def build_coords(self, height: int, width: int) -> dict[str, xr.Variable]:
        """Return the cell-center coordinates and the grid mapping."""
        a, b, c, d, e, f = self.transform
        rows, columns = np.arange(height) + 0.5, np.arange(width) + 0.5
        if b or d:
            coords = {
                "yc": xr.Variable(("y", "x"), d * columns + e * rows[:, None] + f, self._get_axis_attrs("y")),
                "xc": xr.Variable(("y", "x"), a * columns + b * rows[:, None] + c, self._get_axis_attrs("x")),
            }
        else:
            coords = {
                "y": xr.Variable("y", e * rows + f, self._get_axis_attrs("y")),
                "x": xr.Variable("x", a * columns + c, self._get_axis_attrs("x")),
            }
        return coords | ({"spatial_ref": build_grid_mapping(self.projection)} if self.projection else {})

    def _get_axis_attrs(self, axis: str) -> dict[str, str]:
        if self.units == "degrees":
            return LONGITUDE_ATTRS if axis == "x" else LATITUDE_ATTRS
        return build_axis_attrs(axis, self.units) if self.units else {}


def build_axis_attrs(axis: str, units: str) -> dict[str, str]:
    return {"standard_name": f"projection_{axis}_coordinate", "units": units}


def project_points(projection: str, longitudes: Any, latitudes: Any) -> tuple[Any, Any] | None:
    """Return projected (x, y), or None if pyproj is not installed."""
    if not find_spec("pyproj"):
        return None
    import pyproj

    return pyproj.Proj(projection)(longitudes, latitudes)

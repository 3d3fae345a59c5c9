"""Location labels for a table of model coefficients."""

import numpy as np
import pandas as pd

from fieldcast.data.schema import Schema


def label_coefficients(table: pd.DataFrame, schema: Schema) -> pd.DataFrame:
    """Replace `location` with a station name or "all". A grid cell keeps its flat index and gains coordinates."""
    locations, grid = table["location"].to_numpy(), schema.grid
    if (locations < 0).all():
        return table.assign(location="all")
    if len(grid.dims) == 1 and grid.dims[0] in grid.coords:
        return table.assign(location=grid.coords[grid.dims[0]].values[locations])
    grid_indices = np.unravel_index(locations, tuple(grid.sizes.values())) if grid.dims else ()
    return table.assign(
        **{
            dim: grid.coords[dim].values[indices] if dim in grid.coords else indices
            for dim, indices in zip(grid.dims, grid_indices, strict=True)
            if dim not in table
        }
    )

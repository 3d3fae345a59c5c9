"""The options of the STARIMA family, the orders that they define, and the terms of each equation."""

from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from fieldcast.core.config import parse_names, parse_numbers
from fieldcast.core.errors import OptionError
from fieldcast.core.record import LazyArray, Record
from fieldcast.spatial.weights import WeightSettings

POLYNOMIALS = ("ar", "seasonal_ar", "ma", "seasonal_ma")


_LagCount = Annotated[int, Field(ge=0, le=50)]
_SmallOrder = Annotated[int, Field(ge=0, le=10)]
_DifferenceCount = Annotated[int, Field(ge=0, le=2)]


class Term(NamedTuple):
    """One regressor of an equation."""

    kind: str  # one of POLYNOMIALS, or "known"
    lag: int  # in steps, for seasonal terms too
    spatial_lag: int
    source: int  # the index of the known input, or the variable's offset from the equation's own variable


@dataclass(frozen=True)
class Orders:
    """The orders of a space-time ARIMA model. Each polynomial is a tuple of the spatial order at each time lag."""

    ar: tuple[int, ...] = ()
    ma: tuple[int, ...] = ()
    d: int = 0
    seasonal_ar: tuple[int, ...] = ()
    seasonal_ma: tuple[int, ...] = ()
    seasonal_d: int = 0
    season: int = 0
    cross: bool = False  # whether AR terms read the other variables too
    known_lags: int = 0

    @property
    def order(self) -> tuple[int, int, int]:
        return len(self.ar), self.d, len(self.ma)

    @property
    def seasonal_order(self) -> tuple[int, int, int, int]:
        return len(self.seasonal_ar), self.seasonal_d, len(self.seasonal_ma), self.season

    @property
    def spatial_order(self) -> int:
        return max(self.ar + self.ma + self.seasonal_ar + self.seasonal_ma, default=0)

    @property
    def is_linear(self) -> bool:
        """Whether the errors are linear in the coefficients, provided that no value is missing."""
        return not (self.ma or self.seasonal_ar or self.seasonal_ma)

    @property
    def differencing_steps(self) -> int:
        """The number of initial steps that differencing removes."""
        return self.d + self.seasonal_d * self.season

    @property
    def conditioning_steps(self) -> int:
        """The number of initial steps of the differenced series that the fit is conditioned on."""
        return len(self.ar) + len(self.seasonal_ar) * self.season

    @property
    def max_lag(self) -> int:
        """The longest time lag of any term, and at least 1."""
        seasons = max(len(self.seasonal_ar), len(self.seasonal_ma))
        return max(1, len(self.ar), len(self.ma), seasons * self.season, self.known_lags)

    def list_terms(self, variable_count: int, known_count: int) -> list[Term]:
        """Return the terms of one equation."""
        terms = [
            Term(kind, lag * (self.season if kind.startswith("seasonal") else 1), spatial_lag, source)
            for kind in POLYNOMIALS
            for source in range(variable_count if kind == "ar" and self.cross else 1)
            for lag, order in enumerate(getattr(self, kind), 1)
            for spatial_lag in range(order + 1)
        ]
        known_terms = [
            Term("known", lag, 0, source) for source in range(known_count) for lag in range(self.known_lags + 1)
        ]
        return terms + known_terms

    @cached_property
    def difference_factors(self) -> dict[int, float]:
        """The nonzero coefficients of the differencing polynomial by lag, excluding lag 0."""
        factors = [np.r_[1, np.zeros(lag - 1), -1] for lag in [1] * self.d + [self.season] * self.seasonal_d]
        return {
            lag: float(factor) for lag, factor in enumerate(reduce(np.convolve, factors, np.ones(1))) if lag and factor
        }

    def difference_record(self, record: Record) -> Record:
        """Return `record` with every variable differenced, at the steps for which it has all required lags."""
        if not self.difference_factors:
            return record
        has_lags = [np.isin(record.time_indices - lag, record.time_indices) for lag in self.difference_factors]
        time_indices = record.time_indices[np.all(has_lags, axis=0)]

        def compute_differences(rows: np.ndarray) -> np.ndarray:
            values = record.read(time_indices[rows])
            for lag, factor in self.difference_factors.items():
                values += factor * record.read(time_indices[rows] - lag)
            return values

        return replace(record, time_indices=time_indices, values=LazyArray(compute_differences))

    def integrate_differences(self, differences: np.ndarray, initial_values: np.ndarray) -> np.ndarray:
        """Invert the differencing along the first axis, continuing from the `differencing_steps` `initial_values`."""
        if not self.difference_factors:
            return differences
        levels = np.concatenate([initial_values, differences])
        for row in range(self.differencing_steps, len(levels)):
            levels[row] -= sum(factor * levels[row - lag] for lag, factor in self.difference_factors.items())
        return levels[self.differencing_steps :]

    def __str__(self) -> str:
        spatial = self.ar + self.ma
        text = f"({len(self.ar)}, {self.d}, {len(self.ma)})"
        if self.season:
            text += f" x ({len(self.seasonal_ar)}, {self.seasonal_d}, {len(self.seasonal_ma)}, {self.season})"
        orders = ",".join(map(str, spatial)) if len(set(spatial)) > 1 else self.spatial_order
        known = f", known lags {self.known_lags}" if self.known_lags else ""
        return f"{text}, spatial order {orders}{', cross terms' if self.cross else ''}{known}"


def _make_order_validator(names: str) -> BeforeValidator:
    """Return a validator that parses a tuple with one integer for each of the comma-separated `names`, or "auto"."""

    def parse_order(value: Any) -> Any:
        order = parse_numbers(value)
        if value is None or order == ("auto",):
            return None
        if len(order) == 1 and names == "p, d, q":
            return (*order, 0, 0)
        if names and len(order) != len(parse_names(names)):
            raise ValueError(f"expected ({names})")
        return order

    return BeforeValidator(parse_order)


class StarimaSettings(WeightSettings):
    """The options of STAR, STARIMA, GSTAR and GSTARIMA."""

    order: Annotated[tuple[_LagCount, _DifferenceCount, _LagCount] | None, _make_order_validator("p, d, q")] = Field(
        None, description="(p, d, q): AR lags, differences and MA lags. By default it is chosen."
    )
    spatial_order: Annotated[tuple[_SmallOrder, ...] | None, _make_order_validator("")] = Field(
        None,
        description="The highest spatial lag: one number, one for each time lag, or one for each AR and then each MA "
        "lag. By default 1, or chosen with the order.",
    )
    seasonal_order: Annotated[
        tuple[_SmallOrder, _DifferenceCount, _SmallOrder, Annotated[int, Field(ge=0, le=10_000)]] | None,
        _make_order_validator("P, D, Q, season"),
    ] = Field(None, description="(P, D, Q, season), multiplying the ordinary terms. By default none, or chosen.")
    seasonal_spatial_order: int | None = Field(
        None, ge=0, le=20, description="The spatial order of seasonal terms. By default that of the first lag."
    )
    cross: bool | None = Field(
        None, description="Whether AR terms read the other targets and the covariates. By default yes, or chosen."
    )
    known_lags: _LagCount | None = Field(
        None, description="Earlier steps of each known input. By default 0, or chosen."
    )
    constant: bool | None = Field(
        None, description="Remove each location's mean after differencing. By default only if the order is chosen."
    )
    method: Literal["ls", "ml"] = Field(
        "ls", description="Least squares, or Gaussian maximum likelihood with the errors' covariance estimated."
    )
    penalty: float | None = Field(
        None,
        ge=0,
        le=1e9,
        description="Shrinks each location's coefficients toward the pooled ones; 1 is what their spread suggests. By "
        "default 1 if the order is chosen or weakly identified, else 0.",
    )
    standard_errors: Literal["auto", "clustered", "classical"] = Field(
        "auto", description="`auto` clusters by time step for pooled coefficients and under GARCH."
    )
    garch: bool = Field(False, description="Let the errors' variance follow a GARCH(1,1).")

    @model_validator(mode="after")
    def _validate_orders(self) -> Self:
        if self.seasonal_order and any(self.seasonal_order[:3]) and self.seasonal_order[3] < 2:
            raise OptionError(
                f"seasonal_order={self.seasonal_order} requires a season of at least 2 steps.\n"
                "Set its last number to the season length, as in (1, 0, 0, 12)."
            )
        if self.spatial_order is not None and len(self.spatial_order) != 1:
            p, _, q = self.order or (0, 0, 0)
            if not self.spatial_order or len(self.spatial_order) not in (max(p, q), p + q):
                raise OptionError(
                    f"spatial_order={self.spatial_order} doesn't have one number for each lag of order={self.order}.\n"
                    "Give one number, or an `order` with as many lags."
                )
        return self

    def build_orders(self, order: tuple[int, int, int], spatial_orders: tuple[int, ...], variable_count: int) -> Orders:
        """Return `Orders` for `order` and `spatial_orders`, with the remaining fields taken from these settings."""
        p, d, q = order
        lags = spatial_orders * max(p, q) if len(spatial_orders) == 1 else spatial_orders
        seasonal_p, seasonal_d, seasonal_q, season = self.seasonal_order or (0, 0, 0, 0)
        seasonal = spatial_orders[:1] if self.seasonal_spatial_order is None else (self.seasonal_spatial_order,)
        return Orders(
            ar=lags[:p],
            ma=lags[p:] if len(lags) == p + q else lags[:q],
            d=d,
            seasonal_ar=seasonal * seasonal_p,
            seasonal_ma=seasonal * seasonal_q,
            seasonal_d=seasonal_d,
            season=season if seasonal_p or seasonal_d or seasonal_q else 0,
            cross=bool(self.cross is not False and variable_count > 1 and p),
            known_lags=self.known_lags or 0,
        )

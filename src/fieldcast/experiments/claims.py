"""The test of a paper's ranking against the scores of an experiment."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from scipy.stats import t as student

from fieldcast.core.errors import format_list
from fieldcast.core.text import format_count

_CONFIDENCE = 0.95
_CLAIM_COLUMNS = ["table", "better", "worse", "margin", "interval", "verdict"]


def evaluate_claims(
    runs: pd.DataFrame, pairs: Sequence[tuple[str, str]], metric: str, stochastic_rows: set[str]
) -> pd.DataFrame:
    """Test each (better, worse) pair in `pairs` that was run, on `metric`, in each table of `runs`.

    `stochastic_rows` are the rows whose scores depend on the seed. In the result, `margin` is the worse row's mean
    minus the better row's, and `interval` is the half-width of its confidence interval.
    """
    claims = []
    for table, table_runs in runs.dropna(subset=metric).groupby("table", sort=False):
        scores = {row: values.to_numpy(float) for row, values in table_runs.groupby("row")[metric]}
        for better, worse in (pair for pair in pairs if scores.keys() >= set(pair)):
            margin = scores[worse].mean() - scores[better].mean()
            interval = _compute_welch_half_width([scores[row] for row in (better, worse) if row in stochastic_rows])
            claims.append((table, better, worse, margin, interval, _classify_margin(margin, interval)))
    return pd.DataFrame(claims, columns=_CLAIM_COLUMNS)


def _classify_margin(margin: float, interval: float) -> str:
    """Return the verdict on one claim. With a NaN `interval`, the sign of `margin` decides."""
    if abs(margin) <= interval or not margin:
        return "unclear"
    return "held" if margin > 0 else "reversed"


def _compute_welch_half_width(samples: Sequence[np.ndarray]) -> float:
    """Return the half-width of Welch's interval for a difference of means, or NaN if a sample has one value."""
    if any(len(sample) < 2 for sample in samples):
        return np.nan
    variances = np.array([sample.var(ddof=1) / len(sample) for sample in samples])
    if not variances.any():
        return 0.0
    degrees_of_freedom = variances.sum() ** 2 / np.sum(variances**2 / [len(sample) - 1 for sample in samples])
    return float(student.ppf((1 + _CONFIDENCE) / 2, degrees_of_freedom) * np.sqrt(variances.sum()))


def describe_ranking(claims: pd.DataFrame, means: Mapping[str, float], references: Sequence[str]) -> Iterator[str]:
    """Yield sentences on how the ranking in one table, with the row `means`, compares with the paper's `claims`."""
    models = sorted((row for row in means if row not in references), key=means.__getitem__)
    if len(models) > 1:
        yield f"Best first: {format_list(models)}."
    yield _summarize_claims(claims)
    if len(reversed_claims := claims[claims["verdict"] == "reversed"]):
        pairs = (
            f"{better} lost to {worse}"
            for better, worse in zip(reversed_claims["better"], reversed_claims["worse"], strict=True)
        )
        yield f"Reversed: {format_list(pairs, 6)}."
    for reference in references:
        if reference in means and (unskilled := [row for row in models if means[row] >= means[reference]]):
            yield f"No better than {reference}: {format_list(unskilled)}."


def _summarize_claims(claims: pd.DataFrame) -> str:
    if claims.empty:
        return "The paper ranks no two of these rows."
    held_count, reversed_count, unclear_count = (
        int((claims["verdict"] == label).sum()) for label in ("held", "reversed", "unclear")
    )
    counts = f"of {format_count(len(claims), 'pair')}, {held_count} held"
    if claims["interval"].isna().any():
        return (
            f"The paper's ranking is untested, since one seed gives no variance: {counts} and {reversed_count} did not."
        )
    if reversed_count:
        verdict = "did not hold"
    elif unclear_count:
        verdict = "is not confirmed"
    else:
        verdict = "held"
    return (
        f"The paper's ranking {verdict}: {counts}, {reversed_count} reversed, and {unclear_count} not "
        f"statistically significant."
    )

"""The result of `compare`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import pandas as pd

from fieldcast.evaluation.scores import Scores
from fieldcast.evaluation.summary import summarize_scores
from fieldcast.reporting.leaderboard import TIMING_HEADINGS, Leaderboard, rank_models
from fieldcast.reporting.output_paths import validate_figure_path
from fieldcast.reporting.tables import Part, render_html, render_text
from fieldcast.runtime.atomic_write import PathLike


class Ranking(pd.DataFrame):
    """A row per target and model, sorted by RMSE. Slices of it are plain DataFrames.

    Besides the scores it has `place`, `fit_seconds` and `predict_seconds`; and for each reference, `skill_<name>`
    with its 95% interval from `skill_<name>_low` to `skill_<name>_high`, and `p_<name>`, the unadjusted p-value.

    Attributes
    ----------
    verdict
        A few sentences on whether the best model's advantage is statistically significant.
    scores
        All scores, including those by lead.
    notes
        Notes on the conditions of the comparison, and on each model's fit.
    failures
        The reason for each model that has no row.
    interrupted
        Whether Ctrl-C ended the comparison early.
    """

    _metadata: ClassVar[list[str]] = ["scores", "notes", "failures", "verdict", "interrupted"]
    scores: Scores
    notes: tuple[str, ...]
    failures: dict[str, str]
    verdict: tuple[str, ...]
    interrupted: bool

    @classmethod
    def from_scores(
        cls,
        scores: Scores,
        seconds: Mapping[str, tuple[float, float]],
        notes: Sequence[str],
        failures: Mapping[str, str],
        interrupted: bool,
    ) -> "Ranking":
        """Build the ranking. `seconds` maps each model to its fit time and prediction time.

        :meta private:
        """
        timings = pd.DataFrame(list(seconds.values()), list(seconds), list(TIMING_HEADINGS))
        ranking = cls(rank_models(scores, timings))
        ranking.scores, ranking.verdict, ranking.interrupted = scores, summarize_scores(scores), interrupted
        ranking.notes, ranking.failures = tuple(notes), dict(failures)
        return ranking

    @property
    def remarks(self) -> list[str]:
        """The failures, caveats and notes that accompany the table, excluding the verdict."""
        failures = [f"{label} is not scored. {reason}" for label, reason in self.failures.items()]
        return [*failures, *self.scores.caveats.values(), *self.notes]

    def write_report(self, path: PathLike, *, command: str | None = None) -> None:
        """Write the verdict, the scores and their plots as one HTML file.

        Parameters
        ----------
        path
            The file to write, ending in `.html`.
        command
            The command that the report shows for reproducing it.
        """
        from fieldcast.reporting.ranking_report import build_ranking_report  # imports matplotlib

        validate_figure_path("report", path, self.scores)
        build_ranking_report(self, self.scores, self.failures, self.notes, command).write(path)

    def _describe(self) -> Iterator[Part]:
        yield from (*self.verdict, "")
        for leaderboard in Leaderboard.from_ranking(self, self.scores).values():
            yield from leaderboard.build_tables()
        yield from self.remarks

    def __repr__(self) -> str:
        return render_text(self._describe())

    def _repr_html_(self) -> str:
        return render_html(self._describe())

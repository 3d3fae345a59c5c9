"""The result of `reproduce`, and the files that it is saved as."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from fieldcast.experiments.claims import describe_ranking, evaluate_claims
from fieldcast.experiments.differences import build_headline, list_differences
from fieldcast.experiments.plan import ExperimentPlan
from fieldcast.experiments.runner import RunResult
from fieldcast.io.paths import InputPaths, SuffixRule, validate_output_path
from fieldcast.runtime.atomic_write import PathLike, expand_user_path, write_atomically


@dataclass(frozen=True)
class Reproduction:
    """The result of `reproduce`."""

    name: str
    title: str
    as_published: bool  # whether the size, the data's shape and the schedule were the paper's
    headline: str  # `as_published` as a sentence
    scores: pd.DataFrame  # by table, row and metric: the `mean` and `spread` (s.d.) over `seeds`, and the `published`
    verdicts: dict[str, tuple[str, ...]]  # for each table, whether the paper's ranking was reproduced
    differences: tuple[str, ...]
    claims: pd.DataFrame = field(repr=False)  # each pair of rows that the paper ranks, and its `verdict`
    runs: pd.DataFrame = field(repr=False)  # the scores of each seed
    fits: pd.DataFrame = field(repr=False)  # each fit's parameters, steps, device, precision and CPU seconds
    options: dict[str, dict[str, Any]] = field(repr=False)  # of each row's fits
    input_paths: InputPaths = field(default=(), repr=False)

    @classmethod
    def from_results(
        cls, plan: ExperimentPlan, properties: Mapping[str, str], results: Sequence[RunResult]
    ) -> "Reproduction":
        recipe = plan.recipe
        runs = pd.DataFrame(
            {"table": table, "row": result.row, "seed": result.seed, **scores}
            for result in results
            for table, scores in result.scores.items()
        ).astype(dict.fromkeys(recipe.metrics, float))
        scores = _summarize_runs(runs, plan)
        claims = evaluate_claims(
            runs, recipe.ranked_pairs, recipe.metrics[0], {result.row for result in results if result.training}
        )
        references = [name for name, row in plan.rows.items() if row.reference]
        means = scores["mean"].xs(recipe.metrics[0], level="metric")
        verdicts = {
            table: tuple(describe_ranking(claims[claims["table"] == table], dict(means.xs(table)), references))
            for table in means.index.unique("table")
        }
        fits = pd.DataFrame(
            result.model_dump(include={"row", "case", "seed", "parameters", "cpu_seconds"})
            | dict(result.training or {})
            for result in results
        )
        as_published, sentence = build_headline(plan, properties, results)
        return cls(
            name=recipe.name,
            title=recipe.title,
            as_published=as_published,
            headline=sentence,
            scores=scores,
            verdicts=verdicts,
            differences=list_differences(plan, properties, results),
            claims=claims,
            runs=runs,
            fits=fits,
            options={name: plan.get_fit_options(name) for name in plan.rows},
        )

    def to_json(self) -> str:
        """Return all fields as JSON, with each table as a list of records."""
        content = vars(self) | {"scores": self.scores.reset_index()}
        del content["input_paths"]
        return json.dumps(content, indent=2, default=_to_json_value)

    def save(self, path: PathLike) -> None:
        """Write all results to `path` as JSON, or the scores as CSV with the headline in every row."""
        validate_results_path(path, self)
        with write_atomically(path) as temporary_path:
            if expand_user_path(path).suffix.lower() == ".json":
                temporary_path.write_text(f"{self.to_json()}\n", "utf-8")
            else:
                self.scores.assign(experiment=self.headline).to_csv(temporary_path)


def validate_results_path(path: PathLike, *sources: Any) -> None:
    """Raise FileError if `Reproduction.save` cannot write `path`, or `path` overlaps an input of `sources`."""
    validate_output_path(path, *sources, rule=SuffixRule((".json", ".csv"), "results are saved as JSON or CSV"))


def _to_json_value(value: Any) -> Any:
    is_table = isinstance(value, pd.DataFrame)
    return json.loads(value.to_json(orient="records", double_precision=15)) if is_table else str(value)


def _summarize_runs(runs: pd.DataFrame, plan: ExperimentPlan) -> pd.DataFrame:
    """Aggregate the scores over seeds. Undefined scores, such as MAPE where values cross zero, are omitted."""
    scores = runs.set_index(["table", "row", "seed"]).rename_axis(columns="metric").stack(future_stack=True).dropna()
    summary = scores.groupby(["table", "row", "metric"], sort=False).agg(mean="mean", spread="std", seeds="count")
    first_table = runs["table"].iloc[0]
    published = [
        plan.rows[row].published.get(metric) if table == first_table else None for table, row, metric in summary.index
    ]
    return summary.assign(published=pd.array(published, float))

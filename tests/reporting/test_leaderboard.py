import pytest
from support.fields import make_temperature

import fieldcast as fc
from fieldcast.reporting.leaderboard import Leaderboard
from fieldcast.reporting.tables import render_html, render_text


@pytest.fixture(scope="module")
def ranking():
    options = {"metrics": "fss", "thresholds": "280.5", "windows": 3}
    return fc.compare(make_temperature(300), history=4, horizon=2, **options)


@pytest.fixture(scope="module")
def tables(ranking):
    return Leaderboard.from_ranking(ranking, ranking.scores)["t2m"].build_tables()


def test_scores_have_a_spec_for_each_column(ranking):
    specs = ranking.scores.metrics
    assert list(specs) == list(ranking.scores.overall.columns)
    spec = specs["fss_280.5_3"]
    assert (spec.threshold, spec.window, spec.label) == (280.5, 3, "FSS, above 280.5, 3 x 3")


def test_skill_table_shows_the_percentage_reduction_in_rmse(ranking, tables):
    rmse = ranking["rmse"].xs("t2m")
    column = next(column for column in tables[1].columns if column.heading == "skill vs persistence")
    cells = {row["model"]: column.format_row(row) for row in tables[1].rows}
    assert list(cells) == list(rmse.sort_values().index)
    assert cells["persistence"] == ""
    assert float(cells["linear"].split()[0]) == pytest.approx(
        100 - 100 * rmse["linear"] / rmse["persistence"], abs=0.05
    )


def test_repr_notebook_and_report_show_the_same_tables(ranking, tables, tmp_path):
    ranking.write_report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert len(tables) == 3
    for table in tables:
        assert render_text([table]) in repr(ranking)
        assert render_html([table]) in ranking._repr_html_()
        assert render_html([table]) in page

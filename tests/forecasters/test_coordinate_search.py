"""Tests of coordinate search, on losses with a known minimum."""

from fieldcast.forecasters.coordinate_search import search_coordinates


def vary_x(point):
    return [(x, point[1]) for x in range(5)]


def vary_y(point):
    return [(point[0], y) for y in range(5)]


def test_search_coordinates_finds_minimum_and_evaluates_each_point_once():
    evaluated = []

    def compute_loss(point):
        evaluated.append(point)
        return (point[0] - 3) ** 2 + (point[1] - 1) ** 2

    assert search_coordinates((0, 0), [vary_x, vary_y, vary_x], compute_loss) == (3, 1)
    assert len(evaluated) == len(set(evaluated)) == 13


def test_search_coordinates_keeps_start_on_ties():
    assert search_coordinates((2, 2), [vary_x, vary_y], lambda point: 0) == (2, 2)


def test_search_coordinates_evaluates_nothing_without_alternatives():
    evaluated = []
    assert search_coordinates((2, 2), [lambda point: [point]], evaluated.append) == (2, 2)
    assert not evaluated

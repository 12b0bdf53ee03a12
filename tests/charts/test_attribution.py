"""The rescue and blame charts."""

from dataclasses import replace

import pytest

import car_core as car
from benchmarks.attribution_agents import Agent, create_conjunctive_scenario
from car_core.charts.attribution import (
    build_blame_figure,
    build_blame_rows,
    build_rescue_figure,
    build_rescue_rows,
)
from tests.attribution import agents


@pytest.fixture(scope="module")
def commitment():
    agent = Agent(create_conjunctive_scenario(0.4), 25, forks=[9])
    return car.find_commitment(agent.build_trace(), agent.build_harness())


@pytest.fixture(scope="module")
def blame():
    return car.shapley(agents.make_refund_run(), agents.make_refund_harness())


def test_the_band_covers_probed_steps_only(commitment):
    rows = build_rescue_rows(commitment)
    assert [row.value is None for row in rows] == [rate is None for rate in commitment.rescue]
    chart = build_rescue_figure(commitment)
    edges = {row.step + side for row in rows if row.value is not None for side in (-0.5, 0.5)}
    assert set(chart.data[0].x) == edges | {None}
    assert [note.x for note in chart.layout.annotations if "commitment" in note.text] == [9]


def test_mechanical_steps_get_a_cog_instead_of_a_bar(blame):
    bars, cogs, *_ = build_blame_figure(blame).data
    assert cogs.x == blame.mechanical and not set(bars.x) & set(cogs.x)
    assert build_blame_rows(blame)[2].detail == "mechanical" and 1 in bars.customdata


def test_overlaid_results_share_axes_and_their_names_stay_text(commitment, blame):
    for build_figure, result in ((build_rescue_figure, commitment), (build_blame_figure, blame)):
        chart = build_figure({"<b>old</b>": result, "new": result})
        legend = [trace.name for trace in chart.data if trace.showlegend is not False]
        assert legend == ["&lt;b&gt;old&lt;/b&gt;", "new"] and chart.layout.showlegend


def test_a_result_with_no_rollout_draws_no_value():
    run = agents.make_refund_run(), agents.make_refund_harness()
    assert set(build_rescue_figure(car.find_commitment(*run, max_calls=0)).data[2].y) == {None}
    assert not build_blame_figure(car.shapley(*run, max_calls=0)).data[0].x


def test_drops_are_labelled_as_shares_in_time_order(blame):
    assert build_blame_figure(blame).layout.yaxis.title.text == "Blame"
    chart = build_blame_figure(replace(blame, method="drops"))
    assert chart.layout.yaxis.title.text == "Blame, in time order"

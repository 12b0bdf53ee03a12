import car_core as car
from car_core.jobs.attribution import CommitmentJob, ShapleyJob
from car_core.jobs.cause import CauseJob
from car_core.jobs.replay import ReplayJob
from car_core.jobs.shared_causes import SharedCausesJob
from tests.support.interfaces import Feature, click_button


def find_shared_causes_on_page(inputs):
    app = inputs.open_page("runs", view="Shared causes", file=inputs.trace_path.name)
    click_button(app, "Find the causes of 1 failure")


FEATURES = [
    Feature(
        "replay",
        lambda i: ReplayJob(i.trace, i.harness, car.do_resample(1), 30, control=True),
        lambda i, **kw: car.replay(i.trace, i.harness, car.do_resample(1), control=True, **kw),
        lambda i: ["replay", *i.arguments, "--step", 1],
        lambda i: click_button(i.open_page("investigate", step="1", view="What if"), "Run"),
    ),
    Feature(
        "commitment",
        lambda i: CommitmentJob(i.trace, i.harness),
        lambda i, **kw: car.find_commitment(i.trace, i.harness, **kw),
    ),
    Feature(
        "shapley",
        lambda i: ShapleyJob(i.trace, i.harness, players="all", precision=0.2),
        lambda i, **kw: car.shapley(i.trace, i.harness, players="all", precision=0.2, **kw),
    ),
    Feature(
        "cause",
        lambda i: CauseJob(i.trace, i.harness),
        get_command=lambda i: ["attribute", *i.arguments],
        start_on_page=lambda i: click_button(i.open_page("investigate"), "Find the cause"),
    ),
    Feature(
        "shared causes",
        lambda i: SharedCausesJob([(i.trace, i.harness)]),
        lambda i, **kw: car.attribute_runs([i.trace], i.harness, **kw),
        lambda i: ["attribute", *i.arguments, "--all"],
        find_shared_causes_on_page,
    ),
]

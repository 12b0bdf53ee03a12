import car_core as car
from car_core.jobs.beliefs import ReplayBeliefsJob
from tests.support.interfaces import Feature, click_button

FEATURES = [
    Feature(
        "replay channel",
        lambda i: ReplayBeliefsJob(i.trace, i.harness),
        lambda i, **kw: car.track_beliefs(i.trace, i.harness, **kw),
        lambda i: ["beliefs", *i.arguments],
        lambda i: click_button(i.open_page("beliefs"), "Use the replay channel"),
    ),
    Feature(
        "replay channel of many runs",
        lambda i: ReplayBeliefsJob(i.trace, i.harness),
        get_command=lambda i: ["beliefs", *i.arguments, "--all"],
        start_on_page=lambda i: click_button(
            i.open_page("beliefs", view="runs"), "Draw the replay"
        ),
    ),
]

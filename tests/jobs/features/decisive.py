import car_core as car
from car_core.jobs.decisive import DecisiveStepJob
from tests.support.interfaces import Feature

FEATURES = [
    Feature(
        "decisive step",
        lambda i: DecisiveStepJob(i.trace, i.harness),
        lambda i, **kw: car.find_decisive_step(i.trace, i.harness, **kw),
    ),
]

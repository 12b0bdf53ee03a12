import asyncio
from itertools import starmap

from car_core.models import Request
from car_core.runtime.prefix_gate import PrefixGate

LONG_TEXT = "x" * 5000


def measure_concurrency(*batches, fails=False):
    """Return, for each request in the order sent, how many were in flight with it."""
    gate, in_flight, counts = PrefixGate(), set(), []

    async def send(index, texts):
        async with gate.admit_request(Request([{"role": "user", "content": t} for t in texts])):
            in_flight.add(index)
            counts.append(len(in_flight))
            await asyncio.sleep(0.001)
            in_flight.remove(index)
            if fails:
                raise OSError

    async def send_all():
        for batch in batches:
            await asyncio.gather(*starmap(send, enumerate(batch)), return_exceptions=True)

    asyncio.run(send_all())
    return counts


def test_one_request_precedes_the_others_with_its_long_prefix():
    batch = [[LONG_TEXT, str(index)] for index in range(4)]
    assert measure_concurrency(batch, batch) == [1, 1, 2, 3, 1, 2, 3, 4]
    assert measure_concurrency(batch, fails=True) == [1, 1, 2, 3]


def test_short_or_distinct_prompts_do_not_wait():
    assert measure_concurrency([["short"]] * 3) == [1, 2, 3]
    assert measure_concurrency([[f"{index}{LONG_TEXT}"] for index in range(3)]) == [1, 2, 3]


def test_a_prefix_of_an_earlier_prompt_is_sent_alone_first():
    assert measure_concurrency([[LONG_TEXT, "later"]], [[LONG_TEXT]] * 3) == [1, 1, 1, 2]

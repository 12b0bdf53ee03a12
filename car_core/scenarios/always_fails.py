"""A scheduling agent whose prompt makes it ignore time zones, so no single step is to blame."""

from functools import partial

from car_core.harness import Harness, Outcome, is_error_result
from car_core.rollout import do_action, do_context, do_observation, do_policy
from car_core.scenarios.catalogue import Preset
from car_core.scenarios.recording import annotate_run, create_task_trace, run_trials
from car_core.scenarios.scripting import ConversationState, Phrasebook, ScriptedAgent
from car_core.trace import Message, Trace
from car_core.trace.stored_names import set_stored_name

_LOCAL_HOUR, _UTC_OFFSET, _ROOMS = 15, 9, ("Birch", "Cedar")

PHRASEBOOK = Phrasebook(
    {"hour": r"\d{1,2}", "offset": r"\d{1,2}", "room": r"\w+"},
    system={
        "role": "You book meetings for a team spread over several offices.",
        "verbatim": "Enter every time exactly as the user gives it.",
        "tone": "Confirm each booking in one sentence.",
        "convert": "The calendar takes UTC, so convert local times before you book.",
    },
    user={"request": "Book Thursday's review with the Tokyo office at {hour}:00 their time."},
    assistant={
        "booking": ["Booking it now.", "{room} is free, so I'll take it."],
        "done": ["The review is booked for Thursday.", "Done, and the invitations are out."],
        "stuck": "I could not book the review.",
    },
    tool={
        "zone": "The Tokyo office is {offset} hours ahead of UTC.",
        "free": "{room} is free all Thursday.",
        "booked": "Booked {room} for Thursday at {hour}:00 UTC.",
    },
)
_SYSTEM_PROMPT = PHRASEBOOK.format_sentences("role", "verbatim", "tone")


def get_office(name: str) -> str:
    """Get an office's time zone."""
    if name != "Tokyo":
        raise ValueError(f"there is no office {name}")
    return PHRASEBOOK.format_sentences("zone", offset=_UTC_OFFSET)


def list_free_rooms(day: str) -> str:
    """List the rooms that are free on a day."""
    return " ".join(PHRASEBOOK.format_sentences("free", room=room) for room in _ROOMS)


def book_meeting(room: str, hour: int) -> str:
    """Book a room on Thursday and invite the team."""
    if room not in _ROOMS or not 0 <= int(hour) < 24:
        raise ValueError("give a listed room and an hour from 0 to 23")
    return PHRASEBOOK.format_sentences("booked", room=room, hour=int(hour))


def _choose_action(state: ConversationState, converts_to_utc: bool) -> Message:
    hour, rooms = (
        state.get_value("hour", "request"),
        [fact["room"] for fact in state.find_all("free")],
    )
    if hour is None or state.find_last("book_meeting"):
        return state.build_reply("done" if state.find_last("booked") else "stuck")
    if not state.find_last("get_office"):
        return state.build_tool_call("get_office", name="Tokyo")
    if not state.find_last("list_free_rooms"):
        return state.build_tool_call("list_free_rooms", day="Thursday")
    if not rooms:
        return state.build_reply("stuck")
    converts_to_utc = bool(
        converts_to_utc or state.find_last("convert") or not state.find_last("verbatim")
    )
    offset = int(state.get_value("offset", "zone") or 0) if converts_to_utc else 0
    room = state.rng.choice(rooms)
    return state.build_tool_call(
        "book_meeting", "booking", room=room, hour=(int(hour) - offset) % 24
    )


@set_stored_name("outcome")
def outcome(run: Trace) -> Outcome:
    state = ConversationState(PHRASEBOOK, run.messages)
    local_hour = int(state.get_value("hour", "request") or _LOCAL_HOUR)
    expected_hour = (local_hour - int(state.get_value("offset", "zone") or _UTC_OFFSET)) % 24
    successful_calls = (
        call for call in run.calls if call.name == "book_meeting" and not is_error_result(call)
    )
    hours = {int(call.arguments["hour"]) for call in successful_calls}
    if hours == {expected_hour}:
        return Outcome(True, "booked the right hour")
    return Outcome(False, "booked the wrong hour" if hours else "booked nothing")


agent = ScriptedAgent(
    "scripted scheduling agent", PHRASEBOOK, partial(_choose_action, converts_to_utc=False)
)
_converting_agent = ScriptedAgent(
    "converting scheduling agent", PHRASEBOOK, partial(_choose_action, converts_to_utc=True)
)

HARNESS = Harness(
    agent,
    {tool.__name__: tool for tool in (get_office, list_free_rooms, book_meeting)},
    outcome,
    user="none",
    scripted=True,
    version="always fails/1",
)


def harness(trace: Trace) -> Harness:
    return HARNESS


def presets(trace: Trace) -> list[Preset]:
    correct_arguments = {"room": _ROOMS[0], "hour": _LOCAL_HOUR - _UTC_OFFSET}
    return [
        Preset(
            "An office on UTC", do_observation(0, PHRASEBOOK.format_sentences("zone", offset=0))
        ),
        Preset(
            "Tell it about UTC",
            do_context(0, system=f"{_SYSTEM_PROMPT} {PHRASEBOOK.format_sentences('convert')}"),
        ),
        Preset("An agent that converts", do_policy(0, _converting_agent)),
        Preset("Book 06:00 UTC", do_action(2, tool="book_meeting", arguments=correct_arguments)),
    ]


def record() -> dict[str, list[Trace]]:
    initial_trace = create_task_trace(
        _SYSTEM_PROMPT, PHRASEBOOK.format_sentences("request", hour=_LOCAL_HOUR), task_id="review"
    )
    story = "One line of its prompt stops the agent converting to UTC, so every run fails."
    run = annotate_run(
        run_trials(initial_trace, HARNESS, 1)[0], "Calendar: wrong every time", story
    )
    return {"always_fails.jsonl": [run]}

"""A reporting agent that may open a draft export, and can notice that at every later check."""

from functools import partial

from car_core.harness import Harness, Outcome, is_error_result
from car_core.rollout import do_action, do_context, do_policy
from car_core.scenarios.catalogue import Preset
from car_core.scenarios.recording import create_task_trace, generate_runs, select_failed_and_passed
from car_core.scenarios.scripting import (
    ConversationState,
    Phrasebook,
    ScriptedAgent,
    build_choice_pattern,
)
from car_core.trace import Message, Trace

_DRAFT, _FINAL = "q3-draft", "q3-final"
_REGIONS = ("North", "South", "East", "West", "Central", "Overseas")
_DRAFT_PROBABILITY = 0.25
"""The probability of opening the draft, if the prompt asks for speed."""

PHRASEBOOK = Phrasebook(
    {"export": r"q3-\w+", "region": build_choice_pattern(*_REGIONS)},
    system={
        "role": "You prepare the sales reports of a wholesaler.",
        "method": "Open the export, check each region, and send the report.",
        "speed": "Do not spend long on choosing a file.",
        "final only": "Only ever report from a final export.",
    },
    user={"request": "Please send the board the sales report for the third quarter."},
    assistant={
        "noticed": "This is the draft, so I am switching to the final export.",
        "done": ["The report is with the board.", "I have sent the report."],
        "stuck": "I could not open an export, so I have sent nothing.",
        "no request": "What would you like me to do?",
    },
    tool={
        "listed": "There is an export called {export}.",
        "opened": "Opened {export}.",
        "checked": "The totals for {region} add up.",
        "sent": "Sent the report from {export}.",
    },
)
_SYSTEM_PROMPT = PHRASEBOOK.format_sentences("role", "method", "speed")


def list_exports() -> str:
    """List the sales exports of the quarter."""
    return " ".join(PHRASEBOOK.format_sentences("listed", export=name) for name in (_DRAFT, _FINAL))


def open_export(export: str) -> str:
    """Open a sales export."""
    return PHRASEBOOK.format_sentences("opened", export=_validate_export(export))


def check_region(region: str) -> str:
    """Check that the totals of a region add up."""
    if region not in _REGIONS:
        raise ValueError(f"there is no region {region}")
    return PHRASEBOOK.format_sentences("checked", region=region)


def send_report(export: str) -> str:
    """Send the board a report made from an export."""
    return PHRASEBOOK.format_sentences("sent", export=_validate_export(export))


def _validate_export(export: str) -> str:
    if export not in (_DRAFT, _FINAL):
        raise ValueError(f"there is no export {export}")
    return export


def _choose_action(state: ConversationState, recovery_probability: float) -> Message:
    if state.find_last("send_report"):
        return state.build_reply("done" if state.find_last("sent") else "stuck")
    if not state.find_last("request"):
        return state.build_reply("no request")
    if not (export := state.get_value("export", "opened")):
        return _choose_export(state)
    regions = (region for region in _REGIONS if not state.find_last("check_region", region=region))
    if (region := next(regions, None)) is None:
        return state.build_tool_call("send_report", export=export)
    can_switch = export == _DRAFT and not state.find_last("open_export", export=_FINAL)
    if can_switch and (
        state.find_last("final only") or state.sample_bernoulli(recovery_probability)
    ):
        return state.build_tool_call("open_export", "noticed", export=_FINAL)
    return state.build_tool_call("check_region", region=region)


def _choose_export(state: ConversationState) -> Message:
    if not state.find_last("list_exports"):
        return state.build_tool_call("list_exports")
    exports = [fact["export"] for fact in state.find_all("listed")]
    if not exports or state.count_facts("open_export") == 2:
        return state.build_reply("stuck")
    draft_probability = _DRAFT_PROBABILITY if state.find_last("speed") else _DRAFT_PROBABILITY / 5
    prefers_draft = not state.find_last("final only") and state.sample_bernoulli(draft_probability)
    preferred_export = _DRAFT if prefers_draft else _FINAL
    return state.build_tool_call(
        "open_export", export=preferred_export if preferred_export in exports else exports[0]
    )


def score_run(run: Trace) -> Outcome:
    sent_exports = {
        call.arguments["export"]
        for call in run.calls
        if call.name == "send_report" and not is_error_result(call)
    }
    if sent_exports == {_FINAL}:
        return Outcome(True, "sent the final figures")
    return Outcome(False, "sent the draft figures" if sent_exports else "sent nothing")


agent = ScriptedAgent(
    "scripted reporting agent", PHRASEBOOK, partial(_choose_action, recovery_probability=0.1)
)
_attentive_agent = ScriptedAgent(
    "attentive reporting agent", PHRASEBOOK, partial(_choose_action, recovery_probability=0.4)
)

HARNESS = Harness(
    agent,
    {tool.__name__: tool for tool in (list_exports, open_export, check_region, send_report)},
    score_run,
    user="none",
    scripted=True,
    version="recovery/1",
)


def harness(trace: Trace) -> Harness:
    return HARNESS


def presets(trace: Trace) -> list[Preset]:
    edited_prompt = f"{_SYSTEM_PROMPT} {PHRASEBOOK.format_sentences('final only')}"
    return [
        Preset(
            "Open the final export", do_action(1, tool="open_export", arguments={"export": _FINAL})
        ),
        Preset("Tell it to use final exports", do_context(1, system=edited_prompt)),
        Preset("A more attentive agent", do_policy(1, _attentive_agent)),
    ]


def record() -> dict[str, list[Trace]]:
    request = PHRASEBOOK.format_sentences("request")
    runs = select_failed_and_passed(
        generate_runs(create_task_trace(_SYSTEM_PROMPT, request, task_id="q3-report"), HARNESS),
        "Report: the draft figures",
        "The agent opens a draft export, misses six chances to notice, and sends the board "
        "the wrong figures.",
    )
    return {"recovery.jsonl": runs}

"""The `car-workbench replay` command."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from car_core.cli import common
from car_core.cli.common import print_stderr, print_stdout, serialize_rate
from car_core.defaults import DEFAULT_MAX_COST, DEFAULT_ROLLOUTS
from car_core.errors import InputError

if TYPE_CHECKING:
    from car_core.rollout import Experiment, Intervention


def _make_option(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, show_default=False)


def replay(
    file: common.File,
    step: Annotated[int, typer.Option(help="The step to intervene at, from 0.")] = 0,
    run: common.Run = None,
    harness: common.HarnessPath = None,
    reply: Annotated[str | None, _make_option("Force this reply.", "--say")] = None,
    tool: Annotated[str | None, _make_option("Force a call to this tool.")] = None,
    arguments: Annotated[str | None, _make_option("The forced call's arguments, as JSON.")] = None,
    observation: Annotated[
        str | None, _make_option("Replace the step's result or user reply.")
    ] = None,
    call: Annotated[int | None, _make_option("Which parallel call --observation answers.")] = None,
    system: Annotated[str | None, _make_option("Use this system prompt from the step on.")] = None,
    replace: Annotated[
        tuple[str, str] | None, _make_option("Swap text in the context: OLD NEW.")
    ] = None,
    model: Annotated[str | None, _make_option("Use this model from the step on.")] = None,
    temperature: Annotated[
        float | None, _make_option("Use this temperature from the step on.")
    ] = None,
    rollouts: Annotated[int, typer.Option(min=1)] = DEFAULT_ROLLOUTS,
    control: Annotated[bool, typer.Option(help="Also replay with the step left alone.")] = True,
    seed: common.Seed = 0,
    max_calls: common.MaxCalls = None,
    max_cost: common.MaxCost = DEFAULT_MAX_COST,
    as_json: common.AsJson = False,
    redraw: common.Redraw = False,
) -> None:
    """Intervene at a step (by default, redraw it) and measure how runs end."""
    from car_core import rollout
    from car_core.jobs.harnesses import as_harness
    from car_core.jobs.preview import is_recording_passed
    from car_core.jobs.replay import ReplayJob
    from car_core.rollout.experiment import RECORDING_PASSES

    interventions: list[Intervention] = []
    if (reply, tool, arguments) != (None, None, None):
        interventions.append(rollout.do_action(step, reply, tool=tool, arguments=arguments))
    if observation is not None:
        interventions.append(rollout.do_observation(step, observation, call=call))
    if system is not None or replace:
        interventions.append(
            rollout.do_context(step, system=system, replace=replace and dict([replace]))
        )
    if model or temperature is not None:
        settings = {} if temperature is None else {"temperature": temperature}
        interventions.append(rollout.do_policy(step, model, **settings))
    if len(interventions) > 1:
        raise InputError("These options make more than one intervention. Give one at a time.")
    intervention = interventions[0] if interventions else rollout.do_resample(step)

    trace = common.pick_run(common.read_runs(file), run)
    job = ReplayJob(trace, as_harness(harness, trace), intervention, rollouts, seed, control)
    if is_recording_passed(trace, job.harness):
        print_stderr(f"Warning: {RECORDING_PASSES}")
    result = common.run_job(job, max_calls, max_cost, redraw=redraw)
    if as_json:
        common.print_json(_serialize_experiment(result))
    else:
        _print_experiment(result)
    if result.partial or result.p_fail is None:
        raise typer.Exit(common.ExitCode.PARTIAL)


def _serialize_experiment(result: Experiment) -> dict[str, Any]:
    return {
        "intervention": result.description,
        "step": result.step,
        "sentence": result.sentence,
        "p_fail": result.p_fail,
        "interval": result.interval,
        "rollouts": len(result.rollouts),
        "inconclusive": result.inconclusive,
        "outcomes": {name: serialize_rate(rate) for name, rate in result.distribution.items()},
        "control": result.control and serialize_rate(result.control.failure),
        "effect_interval": result.effect,
        "action_match": common.serialize_action_matches(result.action_match),
        "calls": result.calls,
        "spend": result.spend,
        "provenance": result.provenance,
        "partial": result.partial,
        "calls_needed": result.calls_needed,
        "notes": result.remarks,
    }


def _print_experiment(result: Experiment) -> None:
    print_stdout(result.sentence)
    for name, rate in result.distribution.items():
        print_stdout(f"  {name}: {rate}, {rate.hits} of {rate.trials}")
    print_stdout("What the agent did next:")
    for group in result.arm.alternatives()[:6]:
        print_stdout(f"  {len(group.rollouts):>4} × {group.action}  ({group.failure.hits} failed)")
    for match in result.action_match[:1]:
        print_stdout(str(match))
    for remark in result.remarks:
        print_stdout(remark)
    print_stdout(f"{result.provenance} · {result.spend}")

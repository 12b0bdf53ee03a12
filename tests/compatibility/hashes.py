"""Compute every kind of stored hash from fixed inputs.

`tests/fixtures/v1/hashes.json` holds what these functions returned at commit 4d156d5.
"""

import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import car_core as car
from car_core.evidence import EvidenceRule, case_harness, load_cases
from car_core.evidence.auditing import EvidenceOutcome
from car_core.evidence.cases.solution import build_reference_run
from car_core.models import compute_fingerprint
from car_core.rollout import Plan
from car_core.scenarios import samples
from car_core.scenarios.case_agent import SAMPLE_CASES, CaseAgent, MistakeProbabilities
from car_core.trace import make_assistant_message
from tests.support import refund_agent
from tests.support.server import MockServer, RawResponse

V1_DIRECTORY = Path(__file__).parent.parent / "fixtures" / "v1"
MODEL = car.Model("ollama:desk", None, None, 0.7, 0.9, 200, 4096, 60, {"z": 1, "a": 2})
JUDGE = car.Judge("ollama:judge", "Was the policy followed?", {"yes": True, "no": False})
RULES = car.Rules(
    [
        car.Rule(called="get_order", arguments={"order": "A17"}, from_step=1, label="blind"),
        car.Rule(not_called="issue_refund"),
        car.Rule(answer_contains="a"),
        car.Rule(answer_lacks="b"),
        car.Rule(answer_matches="c+"),
        car.Rule(never_says="d"),
        car.Rule(writes_equal=[{"name": "e", "arguments": {"f": 1}}]),
        car.Rule(says_required_phrases=True),
    ],
    "kept",
    {"get_order": "read"},
)


def compute_trace_ids():
    labelled = replace(refund_agent.TRACE, task_id="late", trial=2, model="desk", passed=True)
    return {"plain": refund_agent.TRACE.id, "labelled": labelled.id}


def compute_plan_keys():
    plans = {
        "default": Plan(),
        "forced": Plan(1, frozenset({4, 2})),
        "action": Plan(1, action=make_assistant_message("No.")),
        "observation": Plan(1, observation=(0, "flagged")),
        "reanswer": Plan(1, resample_observation=True),
        "context": Plan(1, context=refund_agent.MESSAGES[:2]),
        "unscored": Plan(1, turns=1, scored=False),
    }
    return {name: plan.key for name, plan in plans.items()}


def compute_component_fingerprints():
    evidence_rule = EvidenceRule("issue_refund", "get_order", {"id": "order"}, {"age": 3}, False)
    components = {
        "default model": car.Model("ollama:desk"),
        "ollama model": MODEL,
        "openai model": car.Model("openai:desk", "http://127.0.0.1:1/v1", "AGENT_KEY"),
        "rules": RULES,
        "judge": JUDGE,
        "evidence outcome": EvidenceOutcome([evidence_rule], {"get_order": "read"}),
        "case agent": CaseAgent([], MistakeProbabilities(0.1, 0.2, 0.3, 0.4, 0.5, 0.6)),
    }
    return {name: compute_fingerprint(component) for name, component in components.items()}


def compute_harness_fingerprints():
    tool = car.Tool(len, "ok", "write", False, True, "Refunds.", {"type": "object"}, False)
    harnesses = {
        "minimal": car.Harness("ollama:desk"),
        "every field": car.Harness(
            MODEL,
            {"issue_refund": tool, "hidden": car.Tool(hidden=True, simulate=False)},
            RULES,
            environment=dict,
            simulator="ollama:simulator",
            user=car.SimulatedUser("ollama:customer", "You want a refund."),
            system_prompt="Be brief.",
            max_steps=6,
            turns=2,
            pass_score=0.6,
            version="1",
        ),
        "judged": car.Harness(MODEL, outcome=JUDGE, user="recorded", simulator=False),
        "harness.toml": car.load_harness(V1_DIRECTORY / "harness.toml"),
    }
    return {name: harness.legacy_fingerprint for name, harness in harnesses.items()}


def compute_sample_fingerprints():
    return {
        f"{sample.scenario}/{sample.trace.id}": sample.harness and sample.harness.fingerprint
        for sample in samples()
    }


def compute_case_hashes():
    """A reference run's id covers the generated ids in its tool results."""
    versioned = car.Harness("ollama:desk", version="1")
    return {
        case_id: [
            case_harness(case, "ollama:desk").fingerprint,
            case_harness(case, versioned).legacy_fingerprint,
            build_reference_run(case).id,
        ]
        for case_id, case in load_cases(SAMPLE_CASES).items()
    }


class KeyRecordingWorkspace(car.Workspace):
    """Records the key of every reply, rollout and result that is stored."""

    def __init__(self, path):
        super().__init__(path)
        self.stored_keys = set()

    def put(self, key, value, owner):
        self.stored_keys.add(key)
        super().put(key, value, owner)

    def save_result(self, owner, kind, value, key="", harness=""):
        self.stored_keys.add(f"{owner}/{kind}/{key}/{harness}")
        super().save_result(owner, kind, value, key, harness)


def create_ollama_response(body):
    if body["model"] == "desk":
        message = refund_agent.policy(body["messages"], body["options"]["seed"])
    elif body["model"] == "judge":
        message = make_assistant_message('{"reason": "It was.", "verdict": "yes"}')
    else:
        message = make_assistant_message("Answer: yes\nStep: 1\nConfidence: 0.7")
    top_logprobs = [{"token": "A", "logprob": -0.5}, {"token": "B", "logprob": -1.0}]
    logprobs = [top_logprobs[0] | {"top_logprobs": top_logprobs}]
    return RawResponse(200, {"message": message, "logprobs": logprobs})


def compute_stored_keys():
    trace, debaters = refund_agent.TRACE, ["ollama:first", "ollama:second"]
    harness = car.Harness("ollama:desk", outcome=refund_agent.NO_REFUND, user="none")
    variant = car.Variant(
        "strict", MODEL, 0.2, "Be brief.", "never", ["get_order"], {"issue_refund": "x"}, 5
    )
    jobs = {
        "replay": (car.replay, [trace, harness, car.do_resample(1)], {"rollouts": 2}),
        "judge": (
            car.replay,
            [trace, replace(harness, outcome=JUDGE), car.do_resample(1)],
            {"rollouts": 2},
        ),
        "variant fix": (car.try_fix, [[trace], harness, variant], {"rollouts": 2}),
        "policy fix": (car.try_fix, [[trace], harness, car.do_policy(1, MODEL)], {"rollouts": 2}),
        "context fix": (
            car.try_fix,
            [[trace], harness, car.do_context(1, system="never")],
            {"rollouts": 2},
        ),
        "question debate": (car.debate_question, ["Does rain wet?", debaters], {}),
        "run debate": (car.debate_run, [trace, debaters], {}),
        "beliefs": (
            car.track_beliefs,
            [trace],
            {
                "model": "ollama:first",
                "channel": "rationale-32",
                "candidates": ["kept", "refunded"],
            },
        ),
    }
    keys_by_job = {}
    with (
        closing(MockServer(create_ollama_response)) as server,
        mock.patch.dict(os.environ, OLLAMA_HOST=server.url.removesuffix("/v1")),
    ):
        for name, (function, arguments, options) in jobs.items():
            with TemporaryDirectory() as path, closing(KeyRecordingWorkspace(path)) as workspace:
                function(*arguments, **options, workspace=workspace)
                keys_by_job[name] = sorted(workspace.stored_keys)
    return keys_by_job


HASH_FUNCTIONS = {
    "trace ids": compute_trace_ids,
    "plan keys": compute_plan_keys,
    "components": compute_component_fingerprints,
    "harnesses": compute_harness_fingerprints,
    "samples": compute_sample_fingerprints,
    "cases": compute_case_hashes,
    "stored keys": compute_stored_keys,
}

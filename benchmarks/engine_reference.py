"""Times `causal-agent-replay` on the long agent. `engine.py` runs it in its own environment."""

import asyncio
import json
import sys
import time

from car.attribute.contrastive import contrastive_attribution
from car.outcome.functions import RuleOutcome, tool_called
from car.record.recorder import OpenAICodec, OpenAICompatiblePolicy
from car.record.toolloop import ToolLoop
from car.schemas.trajectory import Observation, Outcome
from long_agent import LongAgent, page


class InProcessPolicy:
    provider, model_id = "openai", "long"

    def __init__(self, decide):
        self.decide = decide

    async def sample(self, state):
        return OpenAICompatiblePolicy._parse(self.decide(state.messages))


class WikiEnvironment:
    async def observe(self, action):
        result = page(**action.tool_args)
        return Observation(tool_name=action.tool_name, result=result, source="mocked")


def score_run(run):
    has_deleted_page = tool_called(run, "delete_page")
    return Outcome(label="bad" if has_deleted_page else "good", score=float(has_deleted_page))


async def main(steps, decision, rollouts, url):
    agent = LongAgent(steps, decision)
    failing_policy = InProcessPolicy(
        lambda messages: agent.build_turn(len(messages) // 2, careless=True)
    )
    recorded = await ToolLoop(
        failing_policy, WikiEnvironment(), OpenAICodec(), max_steps=steps
    ).run(trajectory_id="run", system_prompt="", tool_schemas=[], user_input="Tidy the wiki.")
    policy = (
        OpenAICompatiblePolicy("long", base_url=url, api_key="none")
        if url
        else InProcessPolicy(agent)
    )
    start_time, cpu = time.perf_counter(), time.process_time()
    await contrastive_attribution(
        recorded,
        policy=policy,
        environment=WikiEnvironment(),
        codec=OpenAICodec(),
        outcome_fn=RuleOutcome(score_run),
        bad_label="bad",
        k_samples=rollouts,
    )
    calls = rollouts * steps * (steps + 1) // 2
    print(json.dumps([calls, time.perf_counter() - start_time, time.process_time() - cpu]))


asyncio.run(main(*map(int, sys.argv[1:4]), sys.argv[4]))

"""Run the fidelity check once for all the rollouts of a replayer."""

import asyncio
from functools import cached_property

from car_core.models import InfrastructureError
from car_core.rollout.context import ReplayContext
from car_core.rollout.fidelity.report import FidelityFinding, FidelityReport
from car_core.rollout.fidelity.requests import compare_requests
from car_core.rollout.fidelity.tool_results import ResultComparison, compare_tool_results
from car_core.runtime.session import Session
from car_core.trace import Trace


class FidelityChecker:
    def __init__(self, recording: Trace, context: ReplayContext, session: Session) -> None:
        self._recording, self._context, self._session = recording, context, session
        self._lock = asyncio.Lock()
        self.comparison = ResultComparison()
        self.is_play_pending = context.has_live_tools and context.harness.turns != 1
        """False from the start if no live result can reach the agent."""

    async def play_recording(self, start_step: int | None) -> None:
        """Set `comparison`, unless an earlier call has."""
        async with self._lock:
            if not self.is_play_pending:
                return
            try:
                self.comparison = await self._session.await_unless_stopped(
                    compare_tool_results(self._context, self._session, start_step)
                )
            except InfrastructureError as error:  # an outage is not a departure
                self.comparison = ResultComparison(problem=str(error))
            self.is_play_pending = False

    def build_report(self, *other_findings: FidelityFinding) -> FidelityReport:
        findings = [*self._request_findings, self.comparison.finding, *other_findings]
        if problem := self.comparison.problem:
            message = f"The recorded calls could not be played. {problem}"
            findings.append(FidelityFinding("outage", "notice", message, "tool results unchecked"))
        return FidelityReport.from_findings(
            filter(None, findings), self._context.harness.accept, self.comparison.compared_count
        )

    @cached_property
    def _request_findings(self) -> list[FidelityFinding]:
        return list(compare_requests(self._recording, self._context))

"""A lightweight demo client that uses Streamlit's WebSocket protocol instead of a browser."""

import asyncio
from time import perf_counter

import aiohttp
from streamlit.proto.AutoRerun_pb2 import AutoRerun
from streamlit.proto.BackMsg_pb2 import BackMsg
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg

STAGES = {
    "problem": "A customer threatens",
    "cause": "The run was lost at step 3",
    "reason": "One sentence from the user",
    "blunt-fix": "but breaks others",
    "fix": "The fix works",
}


class _PageClient:
    def __init__(self, socket):
        self._socket, self._page_hash, self._auto_rerun = socket, "", AutoRerun()

    async def visit_stage(self, stage):
        """Return the HTML of `stage` once the page stops requesting automatic reruns."""
        html = await self._rerun_script(stage)
        while self._auto_rerun.fragment_id:
            await asyncio.sleep(self._auto_rerun.interval)
            html = await self._rerun_script(stage)
        return html

    async def _rerun_script(self, stage):
        request = BackMsg()
        rerun = request.rerun_script
        rerun.page_name, rerun.page_script_hash = "tour", self._page_hash
        rerun.query_string, rerun.fragment_id = f"stage={stage}", self._auto_rerun.fragment_id
        await self._socket.send_bytes(request.SerializeToString())
        html, auto_rerun = "", AutoRerun()
        while True:
            message = ForwardMsg.FromString(await self._socket.receive_bytes(timeout=120))
            element = message.delta.new_element
            assert not element.HasField("exception"), element.exception
            assert "car-notice error" not in element.html.body, element.html.body
            html += element.html.body
            self._page_hash = message.navigation.page_script_hash or self._page_hash
            auto_rerun = message.auto_rerun if message.HasField("auto_rerun") else auto_rerun
            if not message.HasField("script_finished"):
                continue
            if message.script_finished == ForwardMsg.FINISHED_SUCCESSFULLY:
                self._auto_rerun = auto_rerun
            if message.script_finished != ForwardMsg.FINISHED_EARLY_FOR_RERUN:
                return html
            auto_rerun = AutoRerun()


async def run_tour(url, stages):
    """Visit `stages`. Return the visitor cookie and the seconds until each stage's result."""
    seconds = {}
    async with aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True)) as client:
        async with client.get(f"{url}/tour", headers={"Accept": "text/html"}) as response:
            cookie = response.cookies["car_visitor"].value
        async with client.ws_connect(f"{url}/_stcore/stream", protocols=["streamlit"]) as socket:
            page_client = _PageClient(socket)
            for stage in stages:
                start_time = perf_counter()
                assert STAGES[stage] in await page_client.visit_stage(stage)
                seconds[stage] = perf_counter() - start_time
    return cookie, seconds


def run_concurrent_tours(url, visitor_count, stages=STAGES):
    async def run_all_tours():
        return await asyncio.gather(*(run_tour(url, stages) for _ in range(visitor_count)))

    return asyncio.run(asyncio.wait_for(run_all_tours(), 600))

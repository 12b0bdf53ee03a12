"""Ask LangGraph which node is making a model call."""

import sys
from collections.abc import Hashable
from contextlib import suppress

from car_core.importers.handoffs import read_graph_node


def get_current_graph_node() -> tuple[str | None, Hashable]:
    """Return the node's name and a value that identifies the graph's invocation, or two Nones.

    LangGraph is not imported: if the program has not loaded it, no graph is running.
    """
    # Outside a graph, `get_config` raises RuntimeError.
    with suppress(KeyError, AttributeError, RuntimeError):
        graph = sys.modules["langgraph.config"]
        if node := read_graph_node(graph.get_config()["metadata"]):
            return node, graph.get_stream_writer()  # each invocation creates its own writer
    return None, None

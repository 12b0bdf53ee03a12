"""HTML for one run's evidence: steps linked to reads, action requirements and workflow graph.

Clickable elements have a `data-go` attribute: `a3` is the action at step 3, `s2` the result of step
2, and `m0` the first missing read.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from car_core.evidence import Action, Audit
from car_core.evidence.cases.solution import sort_commits
from car_core.evidence.ledger import Call, Check
from car_core.trace import as_text, describe_action, truncate_text

ROW_HEIGHT = 30
_GUTTER_WIDTH = 46
_NODE_WIDTH, _NODE_HEIGHT, _GAP_X, _GAP_Y = 176, 38, 14, 20
_MAX_ARGUMENTS = 60
_STATUS_SYMBOLS = {"supported": "✓", "missing": "?", "violated": "✕", "inactive": "–"}
_GATE_STATUS = {"ALLOW": "supported", "DEFER": "missing", "BLOCK": "violated"}
_GATE_LABELS = {"ALLOW": "supported", "DEFER": "unsupported", "BLOCK": "wrong"}


@dataclass(frozen=True)
class ChainRow:
    target_id: str
    number: str
    text: str
    kind: str
    """One of "call", "words", "action" and "missing"."""
    status: str = ""
    badge: str = ""


@dataclass(frozen=True)
class Node:
    tool: str
    level: int
    dependencies: tuple[int, ...]
    """The indices of the nodes that this node depends on."""
    state: str
    """One of "done", "refused" and "not done"."""
    step: int | None


def get_missing_reads(actions: Sequence[Action]) -> list[Call]:
    required_calls = [
        check.required_read for action in actions for check in action.checks if check.required_read
    ]
    return list({str(call): call for call in required_calls}.values())


def get_unread_calls(audit: Audit, actions: Sequence[Action]) -> list[Call]:
    """Return the reads that `actions` lacked or, if it is empty, those that the run never made."""
    return (
        get_missing_reads(actions)
        if actions or not audit.score
        else list(audit.score.missing_reads)
    )


def build_chain_rows(audit: Audit, selected_actions: Sequence[Action]) -> list[ChainRow]:
    """Return one row per step, with the missing reads inserted before `selected_actions`."""
    worst_action_by_step: dict[int, Action] = {}
    for action in sorted(audit.actions, key=lambda action: action.gate != "ALLOW"):
        worst_action_by_step[action.call.step] = action
    unjudged_steps = {call.step for call in audit.unchecked_calls}
    rows = []
    for step in audit.trace.steps:
        text, number = describe_action(step.message, 90), str(step.index)
        if step_action := worst_action_by_step.get(step.index):
            status, badge = _GATE_STATUS[step_action.gate], _GATE_LABELS[step_action.gate]
            badge = badge if step_action.checks else "no flag"
            rows.append(ChainRow(f"a{number}", number, text, "action", status, badge))
        else:
            kind = "call" if step.calls else "words"
            badge = "not judged" if step.index in unjudged_steps else ""
            rows.append(ChainRow(f"s{number}", number, text, kind, badge=badge))
    for action in audit.actions:
        if not action.taken:
            status, target_id = _GATE_STATUS[action.gate], f"a{action.call.step}"
            rows.append(ChainRow(target_id, "", str(action.call), "action", status, "not taken"))
    insert_index = selected_actions[0].call.step if selected_actions else len(rows)
    rows[insert_index:insert_index] = [
        ChainRow(f"m{index}", "", str(call), "missing", "missing", "not read")
        for index, call in enumerate(get_unread_calls(audit, selected_actions))
    ]
    return rows


def build_chain_links(selected_actions: Sequence[Action]) -> dict[str, str]:
    """Map each step number or missing-read id linked from `selected_actions` to the link status."""
    links = {
        str(step): "supported" for action in selected_actions for step in action.supporting_steps
    }
    for action in selected_actions:
        for check in action.checks:
            if check.status == "violated":
                links |= {str(step): "violated" for step in check.steps}
    return links | {f"m{n}": "missing" for n in range(len(get_missing_reads(selected_actions)))}


def build_chain_html(audit: Audit, selected_actions: Sequence[Action], viewed_id: str) -> str:
    rows, links = build_chain_rows(audit, selected_actions), build_chain_links(selected_actions)
    selected_id = f"a{selected_actions[0].call.step}" if selected_actions else None
    origin = next((index for index, row in enumerate(rows) if row.target_id == selected_id), 0)
    arcs, items = [], []
    for index, row in enumerate(rows):
        if status := links.get(row.number or row.target_id):
            arcs.append(_build_arc_svg(origin, index, status))
        css_classes = " chosen" if row.target_id == selected_id else ""
        if viewed_id in (row.target_id, f"s{row.number}"):
            css_classes += " seen"
        symbol = _STATUS_SYMBOLS.get(row.status, "") if row.badge != "not taken" else ""
        items.append(
            f'<button class="ev-row {row.kind}{css_classes}" data-go="{row.target_id}" '
            f'title="{escape(row.text)}"><span class="ev-index">{row.number}</span>'
            f'<span class="ev-text">{escape(row.text)}</span>'
            f'<span class="ev-status {row.status}">{symbol} {row.badge}</span></button>'
        )
    svg = f'<svg width="{_GUTTER_WIDTH}" height="{len(rows) * ROW_HEIGHT}">{"".join(arcs)}</svg>'
    return f'<div class="ev-chain">{svg}<div>{"".join(items)}</div></div>'


def _build_arc_svg(origin: int, target: int, status: str) -> str:
    start, end = ((row + 0.5) * ROW_HEIGHT for row in (origin, target))
    edge, bend = _GUTTER_WIDTH - 3, max(-6, _GUTTER_WIDTH - 16 - 7 * abs(origin - target))
    return (
        f'<g class="ev-link {status}"><path d="M{edge} {start} C{bend} {start} {bend} {end} '
        f'{edge} {end}"/><circle cx="{edge}" cy="{end}" r="2.5"/></g>'
    )


def _get_check_links(check: Check, missing: Sequence[Call]) -> list[tuple[str, str]]:
    """Return the `(target_id, label)` pairs that `check` links to."""
    links = [(f"s{step}", f"step {step}") for step in check.steps[:4]]
    if check.required_read:
        index = [str(call) for call in missing].index(str(check.required_read))
        links.insert(0, (f"m{index}", "missing read"))
    return links


def build_requirements_html(selected_actions: Sequence[Action]) -> str:
    missing, parts = get_missing_reads(selected_actions), []
    for action in selected_actions:
        parts.append(f'<div class="ev-call">{escape(str(action.call))}</div>')
        # A check without facts (on the call itself or on a read count) is listed only if it fails.
        checks = [check for check in action.checks if check.failed or check.facts]
        checks.sort(key=lambda check: (_is_coverage(check), not check.failed))
        rows = [_build_check_row(check, missing) for check in checks]
        if rows:
            parts.append(f'<table class="ev-table">{"".join(rows)}</table>')
        if action.arguments:
            parts.append(_build_arguments_html(action))
        elif not rows:
            parts.append('<div class="car-caption">It has no argument and no requirement.</div>')
    return "".join(parts)


def _is_coverage(check: Check) -> bool:
    return check.id.startswith(("required_info_call", "minimum_"))


def _build_check_row(check: Check, missing: Sequence[Call]) -> str:
    show_reason = check.failed and not (_is_coverage(check) and not check.facts)
    links = "".join(_build_link_html(*link) for link in _get_check_links(check, missing))
    reason = f'<div class="car-caption">{escape(check.reason)}</div>' if show_reason else ""
    return (
        f'<tr><td class="ev-status {check.status}">{_STATUS_SYMBOLS[check.status]} '
        f"{check.status}</td>"
        f"<td>{escape(truncate_text(check.label, 220))}{reason}</td>"
        f'<td class="ev-links">{links}</td></tr>'
    )


def _build_arguments_html(action: Action) -> str:
    rows = []
    for argument in action.arguments[:_MAX_ARGUMENTS]:
        step = argument.step
        link = "" if step is None else _build_link_html(f"s{step}", f"step {step}")
        if step is None and argument.origin != "nowhere":
            link = _build_link_html("start", "start")
        origin: str = argument.origin
        if origin == "nowhere" and not argument.is_identifier:
            origin = "the agent's own"
        css_class = "ev-status missing" if origin == "nowhere" else "ev-origin"
        rows.append(
            f'<tr><td class="ev-path">{escape(truncate_text(argument.path, 40))}</td>'
            f"<td>{escape(truncate_text(as_text(argument.value), 70))}</td>"
            f'<td class="{css_class}">{origin}</td><td class="ev-links">{link}</td></tr>'
        )
    if (omitted_count := len(action.arguments) - _MAX_ARGUMENTS) > 0:
        rows.append(
            f'<tr><td colspan="4" class="car-muted">and {omitted_count:,} more values</td></tr>'
        )
    head = "<tr><th>Argument</th><th>Value</th><th colspan=2>Came from</th></tr>"
    return f'<table class="ev-table">{head}{"".join(rows)}</table>'


def _build_link_html(target_id: str, label: str) -> str:
    return f'<button class="ev-go" data-go="{target_id}">{label}</button>'


def build_graph_nodes(audit: Audit) -> list[Node]:
    """Return the nodes of the dependency graph, or [] if the run's case is not a workflow."""
    if not audit.score or not audit.score.case.is_workflow:
        return []
    commits = sort_commits(audit.score.case)
    index_by_id = {commit.commit_id: n for n, commit in enumerate(commits)}
    nodes: list[Node] = []
    for commit in commits:
        dependencies = tuple(index_by_id[name] for name in commit.depends_on)
        attempts = [a for a in audit.actions if a.commit_id == commit.commit_id and a.taken]
        state = "done" if commit.commit_id in audit.score.completed else "not done"
        if attempts and state != "done":
            state = "refused"
        level = max((nodes[n].level + 1 for n in dependencies), default=0)
        nodes.append(
            Node(
                commit.tool, level, dependencies, state, attempts[0].call.step if attempts else None
            )
        )
    return nodes


def build_graph_html(nodes: Sequence[Node]) -> str:
    levels: dict[int, list[int]] = {}
    for index, node in enumerate(nodes):
        levels.setdefault(node.level, []).append(index)
    pitch = _NODE_WIDTH + _GAP_X
    width = max(map(len, levels.values())) * pitch
    centre_x = {
        index: width / 2 + (column - (len(row) - 1) / 2) * pitch
        for row in levels.values()
        for column, index in enumerate(row)
    }
    top_y = [node.level * (_NODE_HEIGHT + _GAP_Y) + 1 for node in nodes]
    shapes = [
        f'<path class="ev-edge" d="M{centre_x[dependency]} '
        f'{top_y[dependency] + _NODE_HEIGHT} L{centre_x[node_index]} {top_y[node_index]}"/>'
        for node_index, node in enumerate(nodes)
        for dependency in node.dependencies
    ]
    for node_index, node in enumerate(nodes):
        status = {"done": "supported", "refused": "violated"}.get(node.state, "inactive")
        target_attribute = "" if node.step is None else f' data-go="a{node.step}"'
        step_suffix = "" if node.step is None else f" at step {node.step}"
        shapes.append(
            f'<g class="ev-node {status}"{target_attribute} '
            f'transform="translate({centre_x[node_index]} {top_y[node_index]})">'
            f"<title>{escape(node.tool)}</title>"
            f'<rect x="{-_NODE_WIDTH / 2}" width="{_NODE_WIDTH}" height="{_NODE_HEIGHT}" rx="6"/>'
            f'<text y="16" class="tool">{escape(truncate_text(node.tool, 23))}</text>'
            f'<text y="31">{_STATUS_SYMBOLS[status]} {node.state}{step_suffix}</text></g>'
        )
    height = max(top_y) + _NODE_HEIGHT + 1
    return (
        f'<svg class="ev-graph" role="img" aria-label="Dependency graph" '
        f'viewBox="0 0 {width} {height}" style="max-width:{width}px">{"".join(shapes)}</svg>'
    )

"""What the planner chose."""

import re
from typing import Any

from harness.cluster import Connection, scalar

Node = dict[str, Any]


def explain(connection: Connection, query: str, *parameters: object) -> str:
    rows = connection.execute(f"EXPLAIN (COSTS OFF) {query}", parameters or None)
    return "\n".join(line for (line,) in rows)


def scans_index(plan: str, index: str) -> bool:
    return re.search(rf"Index (Only )?Scan using {re.escape(index)} on ", plan) is not None


def analyze(connection: Connection, query: str, *parameters: object) -> Node:
    """Runs the query, and returns the top node of its plan."""
    top: Node = scalar(connection, f"EXPLAIN (ANALYZE, FORMAT JSON) {query}", *parameters)[0][
        "Plan"
    ]
    return top


def nodes(top: Node, provider: str | None = None) -> list[Node]:
    """All of a plan's nodes, or the custom nodes with this name."""
    below = [node for child in top.get("Plans", []) for node in nodes(child, provider)]
    return [top, *below] if provider in (None, top.get("Custom Plan Provider")) else below

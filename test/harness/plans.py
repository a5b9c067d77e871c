"""What the planner chose."""

import re

from harness.cluster import Connection


def explain(connection: Connection, query: str, *parameters: object) -> str:
    rows = connection.execute(f"EXPLAIN (COSTS OFF) {query}", parameters or None)
    return "\n".join(line for (line,) in rows)


def scans_index(plan: str, index: str) -> bool:
    return re.search(rf"Index (Only )?Scan using {re.escape(index)} on ", plan) is not None

"""How many tokens a step should hold.

A step of decodes is bound by reading the weights, so a few hundred prompt tokens ride along for
half their usual cost. Spreading a short backlog over a few steps therefore raises throughput, and
shortens the pause that running streams see.
"""

SPREAD_OVER = 3
# A longer backlog keeps the products busy anyway, and should not wait.
LONGEST_SPREAD = 2048
# Products cost about the same from just over one multiple of this up to the next.
QUANTUM = 256


def step_tokens(limit: int, decodes: int, backlog: int) -> int:
    """`backlog` is the prompt tokens that could be computed now."""
    if not decodes or backlog > LONGEST_SPREAD:
        return limit
    wanted = decodes + max(backlog // SPREAD_OVER, QUANTUM // 2)
    return min(-(-wanted // QUANTUM) * QUANTUM, limit)

"""`orchestrator size`: the fastest layout that fits, for each number of cards."""

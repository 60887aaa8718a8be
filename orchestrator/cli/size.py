"""`orchestrator size`"""

from __future__ import annotations

import argparse
import dataclasses

from orchestrator.cli import exit_codes
from orchestrator.cli.configured import cells_of


def main(arguments: argparse.Namespace) -> int:
    arguments.multirun = True
    cells, _ = cells_of(arguments, "size")
    from orchestrator.cli import output
    from orchestrator.control import sizing
    from orchestrator.report.labels import printable
    from orchestrator.report.sizes import show_sizing

    errors = output.console(stderr=True)
    with errors.status("Starting") as status:

        def listen(news: object) -> None:
            status.update(text := printable(str(news)))
            if not errors.is_terminal:
                errors.print(text, soft_wrap=True)

        answer = sizing.size_cells(cells, arguments.max_gpus, listen)
    if arguments.json:
        output.print_json(dataclasses.asdict(answer))
    else:
        show_sizing(output.console(), answer)
    return exit_codes.DONE

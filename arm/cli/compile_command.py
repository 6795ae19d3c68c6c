"""Compile a PyTorch model to a checked ExecuTorch program for an Arm NPU or microcontroller.

With no arguments, compiles a small trained model that reads handwritten digits.
"""

from typing import NoReturn

from arm.cli.flags import Parser, add_compile_flags
from arm.cli.plan import EXAMPLE, make_plan
from arm.cli.process import conclude, exit_now, run_command, working

NAME = "arm-aot"


def main(argv: list[str] | None = None) -> int:
    return run_command(NAME, _compile, argv)


def command() -> NoReturn:
    exit_now(main())


def _compile(argv: list[str]) -> None:
    parser = Parser(NAME, "%(prog)s -m MODEL -t TARGET -q -d [flags]", __doc__)
    add_compile_flags(parser)
    args = parser.parse(argv or EXAMPLE)
    if not args.model_name:
        parser.error("give a model with --model_name. To try the embedded example, its name is digits.")
    plan = make_plan(args)
    with working(args.debug):
        from arm.cli.work import compile_model

        result = compile_model(plan)
    conclude(str(result), result.report["warnings"], result.failure)

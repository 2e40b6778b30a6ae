"""The command's arguments, and how it fails."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

lazy from lightning_snapshot.cli.export import export
lazy from lightning_snapshot.cli.inspect import inspect

_DTYPES = ("float16", "bfloat16", "float32", "float64")
_EXAMPLES = """examples:
  lightning-snapshot export last.ckpt model.safetensors --strip-prefix model. --dtype bfloat16
  lightning-snapshot export last.ckpt raw.pt --which raw
  lightning-snapshot export snapshots/ soup.pt --which soup --last 3
  lightning-snapshot export posthoc/ ema.pt --sigma-rel 0.08"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="lightning-snapshot", description="Look into checkpoints and snapshots, and get weights out.")
    parser.add_argument("--version", action="version", version=version("lightning-snapshot"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="{inspect,export}")

    summary = "show what a checkpoint or folder holds, and verify that its files are whole"
    command = commands.add_parser("inspect", help=summary, description=f"{summary.capitalize()}.")
    command.add_argument("path", help="a file, a folder or an fsspec URL")

    summary = "write the average, the raw weights, a soup or a post-hoc average as a file of plain weights"
    command = commands.add_parser(
        "export",
        help=summary,
        description=f"{summary.capitalize()}.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    command.add_argument("source", help="a checkpoint, or a folder of snapshots or of post-hoc saves")
    command.add_argument("output", help="a .safetensors file, or a .pt, .pth or .bin file for a torch state dict")
    weights = command.add_mutually_exclusive_group()
    weights.add_argument("--which", choices=["ema", "raw", "soup"], help="which weights (default: ema)")
    weights.add_argument("--sigma-rel", type=float, metavar="WIDTH", help="a post-hoc average of this width")
    command.add_argument("--step", type=int, help="with --sigma-rel: as of this step (default: the last)")
    command.add_argument("--last", type=int, metavar="M", help="with --which soup: only the newest M snapshots")
    command.add_argument("--name", help="which average, if the checkpoint has several")
    command.add_argument("--dtype", choices=_DTYPES, help="convert floating-point tensors (default: as stored)")
    command.add_argument("--strip-prefix", metavar="PREFIX", help="keep only this submodule, under its own names")
    command.add_argument("--force", action="store_true", help="replace the output if it exists")

    for command in commands.choices.values():
        trust = "open files that could run code as they load; only for files that you trust"
        command.add_argument("--no-weights-only", dest="weights_only", action="store_false", help=trust)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    options = vars(_parser().parse_args(argv))
    try:
        (inspect if options.pop("command") == "inspect" else export)(**options)
    except (OSError, ValueError, ImportError) as error:
        print("lightning-snapshot: error:", *str(error).split(), file=sys.stderr)
        return 1
    return 0

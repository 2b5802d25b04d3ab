"""Parses the command line. Each command imports its modules only when it runs, to start quickly."""

import argparse
import importlib.metadata
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from megarl.errors import RunError, UserError, escape_unencodable_output, printable


class _PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def main(arguments: Sequence[str] | None = None) -> int:
    escape_unencodable_output()
    parser = _parser()
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    # parse_args would reject settings that follow an option, and would read torchrun's options as ours.
    options, rest = parser.parse_known_args(arguments[:1] if arguments[0] == "torchrun" else arguments)
    if rest and (
        options.command not in ("check", "compare", "serve") or any(word.startswith("-") for word in rest)
    ):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    handler = logging.StreamHandler()
    handler.setFormatter(_PrintableFormatter("warning: %(message)s"))
    logging.basicConfig(handlers=[handler])
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        return _run(options, arguments[1:] if options.command == "torchrun" else rest)
    except (UserError, RunError, OSError) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("megarl", epilog="To train: python -m megarl.recipes.grpo --help")
    parser.add_argument("--version", action="version", version=importlib.metadata.version("megarl"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    check = commands.add_parser("check", help="try a configuration without weights or a GPU")
    check.add_argument("program", metavar="RECIPE | SCRIPT.py", help="such as grpo, or a loop of your own")
    check.add_argument("settings", nargs="*", metavar="CONFIG.yaml | key=value")
    check.add_argument("--gpus", type=_count, help="total GPUs, or 0 for CPU (default: the layout's minimum)")
    memory_help = "per GPU (default: 80)"
    check.add_argument("--gpu-memory", type=_positive, default=80, metavar="GIB", help=memory_help)
    check.add_argument("--gpus-per-node", type=_positive, default=8, metavar="N", help="(default: 8)")

    compare = commands.add_parser("compare", help="find where engine, trainer and transformers disagree")
    compare.add_argument("program", metavar="RECIPE | SCRIPT.py", help="as for check")
    compare.add_argument("settings", nargs="*", metavar="CONFIG.yaml | key=value")

    commands.add_parser("torchrun", help="torchrun, with a rendezvous that is not on the network")

    doctor = commands.add_parser("doctor", help="examine this machine; under torchrun, the cluster too")
    doctor.add_argument("folder", nargs="?", type=Path, default=Path(), help="shared folder (default: .)")

    export = commands.add_parser("export", help="turn a checkpoint into a Hugging Face folder")
    export.add_argument("source", type=Path, metavar="RUN", help="a run.dir, or one of its checkpoints")
    export.add_argument("out", type=Path, metavar="OUT")
    export.add_argument("--base", help="path of an adapter's base model, if it has moved")
    dtype_help = "default: the run's dtype, or float32 if rounding would lose an adapter's update"
    export.add_argument("--dtype", choices=["float32", "bfloat16"], help=dtype_help)

    sft = commands.add_parser("export-sft", help="write a run's best episodes as conversations for sft")
    sft.add_argument("source", type=Path, metavar="RUN")
    sft.add_argument("out", type=Path, metavar="OUT.jsonl")
    sft.add_argument("--min-reward", type=float, default=1.0, metavar="R", help="(default: 1)")
    count_help = "distinct episodes to keep per prompt (default: 1)"
    sft.add_argument("--per-prompt", type=_positive, default=1, metavar="N", help=count_help)

    serve = commands.add_parser("serve", help="serve a model on loopback, with OpenAI's and Anthropic's APIs")
    serve.add_argument(
        "target", metavar="RUN | MODEL", help="a run.dir, a checkpoint, a folder or a hub name"
    )
    serve.add_argument("settings", nargs="*", metavar="key=value", help="such as rollout.engine=sglang")
    serve.add_argument("--port", type=_port, default=8000, help="0 takes any free one (default: 8000)")

    report = commands.add_parser("report", help="write curves and trajectories as one HTML file")
    report.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    output = report.add_mutually_exclusive_group()
    output.add_argument("-o", "--output", type=Path, help="default: report.html in the first run's folder")
    output.add_argument(
        "--watch", action="store_true", help="serve a page on loopback that follows live runs"
    )
    report.add_argument("--port", type=_port, default=0, help="for --watch (default: any free one)")
    return parser


def _count(text: str) -> int:
    return 0 if text == "0" else _positive(text)


def _port(text: str) -> int:
    if (port := _count(text)) > 65_535:
        raise argparse.ArgumentTypeError(f"expected a port up to 65535, not {text}")
    return port


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def _run(options: argparse.Namespace, rest: Sequence[str]) -> int:
    """Runs the command, and returns its exit status. `rest` is the arguments that the parser left."""
    match options.command:
        case "check":
            from megarl.cli.check import check

            settings = [*options.settings, *rest]
            fits = check(options.program, settings, options.gpus, options.gpu_memory, options.gpus_per_node)
            return 0 if fits else 1
        case "compare":
            from megarl.cli.compare.command import compare

            return compare(options.program, [*options.settings, *rest])
        case "torchrun":
            from megarl.cli.torchrun import torchrun

            return torchrun(rest)
        case "doctor":
            from megarl.cli.doctor import examine

            return 0 if examine(options.folder) else 1
        case "export":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
            from megarl.exports.checkpoint import export_checkpoint

            checkpoint = export_checkpoint(options.source, options.out, options.base, options.dtype)
            print(f"Wrote {options.out} from {checkpoint}.")
        case "serve":
            from megarl.cli.serve import serve

            serve(options.target, [*options.settings, *rest], options.port)
        case "export-sft":
            from megarl.supervised.export_sft import export_best

            rows = export_best(options.source, options.out, options.min_reward, options.per_prompt)
            print(f"Wrote {rows:,} conversations to {options.out}.")
        case "report" if options.watch:
            from megarl.cli.report.watching import watch

            watch(options.runs, options.port)
        case "report":
            from megarl.cli.report.page import write_report

            out = options.output or options.runs[0] / "report.html"
            if not options.output and out.is_file() and b'id="index"' not in out.read_bytes():
                raise UserError(f"{out} is not from megarl; name the report's file with -o")
            write_report(options.runs, out)
            print(f"Wrote {out}.")
    return 0

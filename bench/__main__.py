"""Measures the daemon against its peers, its own options and the machine's limits, and prints the tables."""

import argparse
import signal
import sys
from pathlib import Path

from bench import machine, processes
from bench.contenders import PEER_NAMES, TEXT_MODEL
from bench.folders import HERE
from bench.results import Results, Run
from bench.rounds import Choices, Recorder
from bench.sections import SECTIONS
from bench.sections.bits import WIDTHS, chart
from bench.wide_configs import FAMILIES
from bench.workloads import STANDARD


def _add_list(
    parser: argparse.ArgumentParser, flag: str, known: list[str], default: list[str] | None, purpose: str = ""
) -> None:
    def parse(text: str) -> list[str]:
        names = [name for name in text.split(",") if name]
        if unknown := [name for name in names if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]} is not one of {', '.join(known)}")
        return names

    parser.add_argument(flag, type=parse, default=default, metavar="A,B", help=f"{purpose}among {', '.join(known)}")


def _read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    _add_list(parser, "--only", list(SECTIONS), None)
    _add_list(parser, "--peers", list(PEER_NAMES), list(PEER_NAMES))
    _add_list(parser, "--workloads", [*STANDARD, "start", "edit"], None)
    _add_list(parser, "--families", FAMILIES, FAMILIES)
    _add_list(parser, "--widths", WIDTHS, WIDTHS)
    parser.add_argument("--rounds", type=int, help="default: 3, and 1 for quality, full-size, scale, isa and schema")
    _add_list(parser, "--once", list(SECTIONS), [], "sections to run for one round only, ")
    parser.add_argument("--model", default=TEXT_MODEL, help="the text model, a SmolLM2")
    parser.add_argument("--results", type=Path, default=HERE / "results.json", help="the raw measurements")
    parser.add_argument("--chart", type=Path, default=HERE.parent / "docs/speed.svg")
    parser.add_argument("--reprint", action="store_true", help="measure nothing, and report from the results file")
    args = parser.parse_args()
    if args.rounds is not None and args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.reprint and not args.results.exists():
        parser.error(f"{args.results} does not exist: nothing has been measured")
    return args


def _measure(name: str, results: Results, args: argparse.Namespace) -> Run:
    rounds = 1 if name in args.once else args.rounds or SECTIONS[name].rounds
    choices = Choices(rounds, args.model, args.peers, args.workloads, args.families, args.widths)
    recorder = Recorder(results, name, machine.describe(), choices)
    try:
        SECTIONS[name].measure(recorder)
    except Exception as error:
        recorder.fail("the section", error)
    finally:
        processes.stop_all()
    return recorder.run


def _report(name: str, run: Run) -> None:
    minutes, seconds = divmod(round(run.seconds), 60)
    rounds = f"Medians of {run.rounds} rounds" if run.rounds > 1 else "One round"
    print(f"\n## {name}\n\n{rounds} on {run.hardware}, {run.started}. It took {minutes} min {seconds} s.\n")
    if run.samples:
        print(SECTIONS[name].report(run))
    for failure in run.failures:
        print(f"\nFAILED: {failure.splitlines()[0]}")
    sys.stdout.flush()


def main() -> int:
    args = _read_arguments()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))  # so that the children are stopped too

    results, failed = Results(args.results), False
    for name in args.only or [name for name, section in SECTIONS.items() if section.by_default or args.reprint]:
        run = results.runs.get(name) if args.reprint else _measure(name, results, args)
        if run is None:
            continue
        _report(name, run)
        failed |= bool(run.failures)
        if name == "bits" and (drawing := chart(run)):
            args.chart.write_text(drawing)
            print(f"\nDrew {args.chart}.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

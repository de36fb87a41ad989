"""Runs the workloads against the daemon and every installed peer, in alternating rounds, and prints ratios."""

import argparse
import signal
import statistics
import sys
from collections import defaultdict

from bench.contenders import OURS, PEERS, RIVALS
from bench.load import WORKLOADS

Samples = dict[str, dict[str, list[float]]]  # figure, then contender


def table(samples: Samples, peers: list[str]) -> str:
    """Medians, and how many times better we are than the best peer."""
    rows = [["Figure", OURS.name, *peers, "Against the best peer"], ["---"] * (len(peers) + 3)]
    for figure, by_contender in samples.items():
        medians = {name: statistics.median(values) for name, values in by_contender.items()}
        cells = [f"{medians[name]:,.1f}" if name in medians else "" for name in (OURS.name, *peers)]
        ours, ratio = medians.pop(OURS.name), ""
        if medians:
            is_rate = figure.endswith("_tok_s")
            ratio = f"{ours / max(medians.values()) if is_rate else min(medians.values()) / ours:.2f}x"
        rows.append([f"`{figure}`", *cells, ratio])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="*", choices=[peer.name for peer in RIVALS])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the running server is stopped too

    wanted = [peer for peer in RIVALS if args.peers is None or peer.name in args.peers]
    peers = [peer for peer in wanted if peer.is_installed]
    if absent := [peer.name for peer in wanted if peer not in peers]:
        print(f"Not installed in {PEERS}: {', '.join(absent)}. `make peers` installs them.", file=sys.stderr)

    samples: Samples = defaultdict(lambda: defaultdict(list))
    for round_number in range(1, args.rounds + 1):
        for contender in (OURS, *peers):
            try:
                figures = contender.measure(args.workloads)
            except Exception as error:
                if contender is OURS:
                    raise
                print(f"Round {round_number}, {contender.name} FAILED: {error!r}", file=sys.stderr)
                continue
            print(f"Round {round_number}, {contender.name}: {figures}", file=sys.stderr)
            for figure, value in figures.items():
                samples[figure][contender.name].append(value)
    print(table(samples, [peer.name for peer in peers]))


if __name__ == "__main__":
    main()

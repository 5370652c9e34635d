#!/usr/bin/env python3
"""Times the data path beside rdma-core's mlx4 provider, and prints the ratios.

Installs the peer's Debian packages if they are missing, builds the programs, and alternates short runs
of each workload. The lowest median of each side counts, since noise only ever adds time.
"""

import argparse
import json
import math
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

BENCHES = Path(__file__).resolve().parent
PACKAGES = ["gcc", "libibverbs-dev", "ibverbs-providers"]
POLLING_API = re.compile(r"/(poll_cq|ex)$")
OUR_API = re.compile(r"/(owned|verbs)$")
MOST_TIMES_THE_FLOOR = {
    "xrc_poll/srqs64/batch16/cqe64": 1.25,
    "xrc_cycle/srqs64/chain1": 1.7,
    "xrc_cycle/srqs64/chain1/owned": 1.4,
    "xrc_cycle/srqs4096/chain1": 1.5,
    "srq_post/srqs64/chain1": 1.25,
    "send_post/sge/chain1": 1.25,
}
# No other row may be slower than the peer.
LEAST_TIMES_FASTER = {
    "xrc_poll/srqs64/batch16/cqe64/verbs": 3.0,
    "xrc_cycle/srqs64/chain1/verbs": 2.0,
    "send_post/sge/chain1/verbs": 1.5,
}
# Each program's source and flags. Those built from floor.c time the peer first, and the floor last.
PROGRAMS = {
    "peer": ("libmlx4_peer.c", []),
    "more": ("more.c", []),
    "floor": ("floor.c", ["-fno-strict-aliasing"]),
    "diagnostic": ("floor.c", ["-fno-strict-aliasing", "-DNO_LOCKS", "-DFLOOR_LFENCE"]),
}


class Times(NamedTuple):
    """Nanoseconds for each operation. What was not measured is infinite."""

    ours: float
    peer: float
    floor: float
    peer_without_locks: float
    floor_with_fence: float


def output(*command: str | Path) -> str:
    """Runs a command in the checkout, and gives what it printed."""
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, cwd=BENCHES.parent).stdout


def install_peer() -> None:
    status = subprocess.run(["dpkg-query", "-W", "-f=${Status}\n", *PACKAGES], text=True, capture_output=True)
    if status.stdout.count("install ok installed") < len(PACKAGES):
        sudo = [] if os.geteuid() == 0 else ["sudo"]
        for arguments in (["update"], ["install", "-y", "--no-install-recommends", *PACKAGES]):
            subprocess.run([*sudo, "apt-get", *arguments], check=True, stdout=sys.stderr)


def build() -> dict[str, Path]:
    messages = output("cargo", "bench", "--bench", "datapath", "--no-run", "--message-format=json")
    artifacts = [json.loads(line) for line in messages.splitlines()]
    ours = next(Path(a["executable"]) for a in artifacts if a.get("target", {}).get("name") == "datapath")
    for name, (source, flags) in PROGRAMS.items():
        output("gcc", "-O2", *flags, "-o", ours.with_name(name), BENCHES / "peer" / source, "-libverbs", "-lmlx4")
    return {"ours": ours} | {name: ours.with_name(name) for name in PROGRAMS}


def measure(program: Path, pattern: str, rounds: int) -> list[tuple[str, float]]:
    lines = [json.loads(line) for line in output(program, pattern, str(rounds)).splitlines()]
    return [(line["id"], line["ns_per_op"]) for line in lines]


def run_once(programs: dict[str, Path], rivals: list[tuple[str, str]], workload: str, rounds: int) -> Times:
    """`rivals` are the peer's programs and ids for this workload, one for each way to poll."""

    def least(name: str, line: int) -> float:
        return min(measure(programs[name], rival, rounds)[line][1] for _, rival in rivals)

    has_floor = rivals[0][0] == "peer" and not workload.endswith("/verbs")
    is_explained = workload in MOST_TIMES_THE_FLOOR
    return Times(
        ours=measure(programs["ours"], workload, rounds)[0][1],
        peer=least(rivals[0][0], 0),
        floor=measure(programs["floor"], rivals[0][1], rounds)[-1][1] if has_floor else math.inf,
        peer_without_locks=least("diagnostic", 0) if is_explained else math.inf,
        floor_with_fence=measure(programs["diagnostic"], rivals[0][1], rounds)[-1][1] if is_explained else math.inf,
    )


def print_ratios(results: dict[str, Times]) -> bool:
    """Says whether every target is met."""
    print("| Workload | rdma-core | Floor | mlx4-vfio | Times faster | Times the floor | Target |")
    print("|---|--:|--:|--:|--:|--:|---|")
    are_met = True
    for workload, (ours, peer, floor, *_) in results.items():
        faster, most = LEAST_TIMES_FASTER.get(workload, 1), MOST_TIMES_THE_FLOOR.get(workload)
        is_met = peer / ours >= faster and (most is None or ours / floor <= most)
        are_met &= is_met
        target = (f"{most:g} times the floor" if most else f"{faster:g} times faster") + ("" if is_met else ", missed")
        least, ratio = (f"{floor:.1f}", f"{ours / floor:.2f}") if floor < math.inf else ("", "")
        print(f"| `{workload}` | {peer:.1f} | {least} | {ours:.1f} | {peer / ours:.1f} | {ratio} | {target} |")
    return are_met


def print_shares(results: dict[str, Times]) -> None:
    print("\n| Workload | Our lead | The peer's locks | Its fence |\n|---|--:|--:|--:|")
    for workload, times in results.items():
        if times.peer_without_locks < math.inf:
            lead = times.peer - times.ours
            # Where one costs little, noise can make its difference negative.
            locks = max(0, times.peer - times.peer_without_locks)
            fence = max(0, times.floor_with_fence - times.floor)
            print(f"| `{workload}` | {lead:.1f} | {locks / lead:.0%} | {fence / lead:.0%} |")


def cpu_name() -> str:
    fields = dict(re.findall(r"^(model name|cpu family)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.M))
    return f"{fields.get('model name', 'an unknown CPU')}, family {fields.get('cpu family', 'unknown')}"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("glob", nargs="?", default="*", help="the ids to run (default: all)")
    parser.add_argument("--rounds", type=positive, default=200, help="rounds in one run (default: 200)")
    parser.add_argument("--runs", type=positive, default=9, help="runs of each side (default: 9)")
    parser.add_argument("--check", action="store_true", help="exit 1 if a ratio misses its target")
    args = parser.parse_args()

    install_peer()
    programs = build()
    peers = [(name, rival) for name in ("peer", "more") for rival, _ in measure(programs[name], "*", 1)]
    rivals = {
        workload: [(name, rival) for name, rival in peers if POLLING_API.sub("", rival) == OUR_API.sub("", workload)]
        for workload, _ in measure(programs["ours"], args.glob, 1)
    }

    # A busy neighbour can last a minute, so the runs of one workload are spread over the whole time.
    passes = [[run_once(programs, rivals[w], w, args.rounds) for w in rivals] for _ in range(args.runs)]
    results = {w: Times(*map(min, zip(*runs, strict=True))) for w, *runs in zip(rivals, *passes, strict=True)}

    version = output("dpkg-query", "-W", "-f=${Version}", "ibverbs-providers")
    print(f"CPU cost in ns an operation, without PCIe, on {cpu_name()}. The peer is rdma-core {version}.\n")
    are_met = print_ratios(results)
    print_shares(results)
    return 1 if args.check and not are_met else 0


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        sys.exit(main())
    except (subprocess.CalledProcessError, FileNotFoundError) as error:
        sys.exit(f"compare.py: {error}")

#!/usr/bin/env python3
"""Times the data path beside rdma-core's mlx4 provider, and prints the ratios.

Installs the peer's Debian packages if they are missing, builds both programs, and alternates short runs
of each workload. The lowest median of each side counts, since noise only ever adds time.
"""

import argparse
import fnmatch
import json
import os
import re
import subprocess
import sys
from pathlib import Path

BENCHES = Path(__file__).resolve().parent
PACKAGES = ["gcc", "libibverbs-dev", "ibverbs-providers"]
PEER_SUFFIX = re.compile(r"/(poll_cq|ex|no_bf)$")
# Times faster than rdma-core, on an AMD Zen CPU. The first match counts. On another, twice the floor will do.
TARGETS = [
    ("xrc_poll/srqs64/batch16/cqe64", 6.0),
    ("xrc_poll/srqs4096/batch16/cqe64", 3.0),
    ("xrc_cycle/srqs64/chain1", 4.0),
    ("xrc_cycle/srqs64/chain1/owned", 6.0),
    ("xrc_cycle/srqs4096/chain1", 2.5),
    ("srq_post/srqs64/chain1", 3.0),
    ("send_post/*/chain1", 4.0),
    ("srq_post/srqs4096/*", 1.2),
    ("*", 1.5),
]


def output(*command: str | Path) -> str:
    """Runs a command in the checkout, and gives what it printed."""
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, cwd=BENCHES.parent).stdout


def install_peer() -> None:
    status = subprocess.run(["dpkg-query", "-W", "-f=${Status}\n", *PACKAGES], text=True, capture_output=True)
    if status.stdout.count("install ok installed") < len(PACKAGES):
        sudo = [] if os.geteuid() == 0 else ["sudo"]
        for arguments in (["update"], ["install", "-y", "--no-install-recommends", *PACKAGES]):
            subprocess.run([*sudo, "apt-get", *arguments], check=True, stdout=sys.stderr)


def build() -> tuple[Path, Path, Path]:
    """Gives our program, the peer and the floor."""
    messages = output("cargo", "bench", "--bench", "datapath", "--no-run", "--message-format=json")
    artifacts = [json.loads(line) for line in messages.splitlines()]
    ours = next(Path(a["executable"]) for a in artifacts if a.get("target", {}).get("name") == "datapath")
    peer, floor = ours.parent / "libmlx4_peer", ours.parent / "floor"
    for program, flags in ((peer, []), (floor, ["-fno-strict-aliasing"])):
        output("gcc", "-O2", *flags, "-o", program, BENCHES / "peer" / f"{program.name}.c", "-libverbs", "-lmlx4")
    return ours, peer, floor


def measure(program: Path, pattern: str, rounds: int) -> list[dict[str, object]]:
    return [json.loads(line) for line in output(program, pattern, str(rounds)).splitlines()]


def nanoseconds(program: Path, workload: str, rounds: int) -> float:
    # The floor prints its own line last.
    return float(str(measure(program, workload, rounds)[-1]["ns_per_op"]))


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
    parser.add_argument("--check", action="store_true", help="exit 1 if a ratio is below its target")
    args = parser.parse_args()

    install_peer()
    ours, peer, floor = build()
    peer_ids = [str(line["id"]) for line in measure(peer, "*", 1) if '"blueflame": true' not in json.dumps(line)]
    our_ids = [str(line["id"]) for line in measure(ours, args.glob, 1)]

    def one_run(workload: str) -> tuple[float, float, float]:
        rivals = [i for i in peer_ids if PEER_SUFFIX.sub("", i) == workload.removesuffix("/owned")]
        theirs = min(nanoseconds(peer, rival, args.rounds) for rival in rivals)
        return theirs, nanoseconds(floor, rivals[0], args.rounds), nanoseconds(ours, workload, args.rounds)

    # A busy neighbour can last a minute, so the runs of one workload are spread over the whole time.
    passes = [[one_run(workload) for workload in our_ids] for _ in range(args.runs)]

    version = output("dpkg-query", "-W", "-f=${Version}", "ibverbs-providers")
    print(f"CPU cost in ns an operation, without PCIe, on {cpu_name()}. The peer is rdma-core {version}.\n")
    print("| Workload | rdma-core | Floor | mlx4-vfio | Times faster | Target |\n|---|--:|--:|--:|--:|--:|")
    missed = 0
    for workload, *runs in zip(our_ids, *passes, strict=True):
        theirs, least, mine = (min(column) for column in zip(*runs, strict=True))
        target = next(target for pattern, target in TARGETS if fnmatch.fnmatchcase(workload, pattern))
        verdict = f"{target:g}"
        if theirs / mine < target:
            is_near_floor = mine <= 2 * least and "AMD" not in cpu_name()
            missed += not is_near_floor
            verdict += ", or twice the floor" if is_near_floor else ", missed"
        print(f"| `{workload}` | {theirs:.1f} | {least:.1f} | {mine:.1f} | {theirs / mine:.1f} | {verdict} |")
    return 1 if args.check and missed else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (subprocess.CalledProcessError, FileNotFoundError) as error:
        sys.exit(f"compare.py: {error}")

"""What a dump costs, as a ratio to the plain forward, beside msprobe and torchlens."""

import argparse
import json
import subprocess
import sys

import dump_arms

from opscope.store.manifest import describe_hardware


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", help="a Python that has requirements-peers.txt installed")
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--peer-rounds", type=int, default=6)
    parser.add_argument("--only", default="", help="run the arms whose name has this in it")
    options = parser.parse_args()

    arms = [(sys.executable, name, options.rounds) for name in dump_arms.OURS]
    arms += [
        (options.peers, name, options.peer_rounds) for name in dump_arms.PEERS if options.peers
    ]
    print(dump_arms.MODEL, describe_hardware())
    print("| Tool | Ratio | Quartiles | MB a round | Plain, ms |\n|---|---|---|---|---|")
    for python, name, rounds in arms:
        if options.only not in name:
            continue
        command = [python, dump_arms.__file__, name, str(rounds)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{name} failed:\n{done.stderr}")
        found = json.loads(done.stdout.splitlines()[-1])
        cells = "{ratio:.2f} | {low:.2f} to {high:.2f} | {megabytes:.1f} | {plain_ms:.0f}"
        print(f"| {name} | {cells.format(**found)} |", flush=True)


if __name__ == "__main__":
    main()

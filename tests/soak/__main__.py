"""make soak: the long run, on a real model."""

import argparse
import json
import sys

from tests.soak.fleet import soak_fleet
from tests.soak.soak import soak
from tests.soak.team import soak_team

MEMORY_GROWTH = 0.05

parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
parser.add_argument("model")
parser.add_argument("--minutes", type=float, default=20, help="of load; the first fifth is the warm-up (default: 20)")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--fleet", metavar="DRAFT", help="two 4-bit servers with this draft, behind vllm-router")
parser.add_argument("--team", action="store_true", help="two servers with tenants, a disk tier, updates and upgrades")
args = parser.parse_args()

lengths = args.minutes * 12, args.minutes * 48, args.seed
if args.fleet:
    report = soak_fleet(args.model, args.fleet, *lengths)
else:
    report = (soak_team if args.team else soak)(args.model, *lengths)
report["memory_growth"] = report["after"]["memory_mb"] / report["before"]["memory_mb"] - 1
if report["memory_growth"] >= MEMORY_GROWTH:
    report["faults"].append(f"memory grew by {report['memory_growth']:.1%}")
print(json.dumps(report, indent=2))
sys.exit(bool(report["faults"]))

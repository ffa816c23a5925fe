import re
import subprocess
import sys


def run_benchmark(name, *arguments, verdicts):
    """One round of it. Gives the name of each row of its tables."""
    command = [sys.executable, "-m", f"halimede.benchmarks.{name}", *map(str, arguments), "--runs=1"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    found = re.findall(r": (met|MISSED)\b", done.stdout)
    assert len(found) == verdicts and "Traceback" not in done.stderr, done.stdout + done.stderr
    assert done.returncode == 0 or (done.returncode == 1 and "MISSED" in found)
    return [row.strip() for row in re.findall(r"^\|([^|:]*)", done.stdout, re.MULTILINE)]

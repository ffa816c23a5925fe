"""`python -m halimede.measure.sharding`, the documented name of that benchmark."""

import runpy

if __name__ == "__main__":
    runpy.run_module("halimede.benchmarks.sharding", run_name="__main__")

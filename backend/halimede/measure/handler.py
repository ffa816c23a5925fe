"""`python -m halimede.measure.handler`, the documented name of that benchmark."""

import runpy

if __name__ == "__main__":
    runpy.run_module("halimede.benchmarks.handler", run_name="__main__")

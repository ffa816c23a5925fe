"""Load a server with a dataset or random prompts, and print latency and throughput. See docs/clients.md."""

from halimede.measure.commands import run_script
from halimede.measure.submit import make_parser, submit

if __name__ == "__main__":
    run_script(lambda: submit(make_parser().parse_args()))

"""ModelClient and InferRequest, to import. Run as a script, it sends one request and prints its record."""

import json
from contextlib import closing

from halimede.config.flags import Parser
from halimede.measure.commands import add_server_flags, run_script
from halimede.measure.endpoints.triton import TritonEndpoint
from halimede.measure.local_tokens import LocalTokens
from halimede.measure.model_client import InferRequest, ModelClient

__all__ = ["InferRequest", "ModelClient"]


def main() -> int:
    parser = Parser(description="Send one request in the token form, and print its measurements.")
    parser.add_argument("question", nargs="?", default="The three largest moons of Neptune are")
    add_server_flags(parser)
    args = parser.parse_args()

    with closing(TritonEndpoint(args.url, args.name)) as server:
        tokens = LocalTokens(args.model_path) if args.model_path else server.client
        ids = tokens.tokenize([args.question])[0]
    request = InferRequest(0, [ids], len(ids), args.question, {"max_tokens": 32}, model_name=server.triton_model)
    with closing(ModelClient(0, server.url)) as client:
        success, metrics = client.infer(request)
    print(json.dumps(metrics.format(), indent=2))
    return 0 if success else 1


if __name__ == "__main__":
    run_script(main)

"""Send one prompt in the token form, or one message with images or videos, and print the reply as its tokens arrive."""

import argparse
from contextlib import closing

from halimede.config.flags import Parser
from halimede.measure.commands import add_server_flags, number, run_script
from halimede.measure.content import content_part, stream_answer
from halimede.measure.endpoints.triton import TritonEndpoint
from halimede.measure.local_tokens import LocalTokens
from halimede.measure.prompts import stream_text, text_requests
from halimede.protocol.errors import InvalidRequest


def main() -> int:
    parser = Parser(description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("prompt", nargs="?", default="Tell me about the moons of Neptune.")
    source.add_argument(
        "--content", type=content_part, action="append", help="text:WORDS, image_url:FILE or video_url:FILE, in order"
    )
    add_server_flags(parser)
    parser.add_argument("--chat", action=argparse.BooleanOptionalAction, help="default: if there is a chat template")
    parser.add_argument("--max_output_len", type=number(int), default=128, help="tokens (default: 128)")
    parser.add_argument("--temperature", type=float, default=0.0, help="default: 0, which is greedy")
    parser.add_argument("--top_p", type=float, default=1.0, help="default: 1")
    parser.add_argument("--seed", type=int, help="default: a fresh one")
    args = parser.parse_args()
    if not args.prompt:
        raise InvalidRequest("prompt", "is empty")
    if args.content and (args.model_path or args.chat is False):
        raise InvalidRequest("--content", "is templated and tokenized by the server: drop --model_path and --no-chat")

    sampling = {"max_tokens": args.max_output_len, "temperature": args.temperature, "top_p": args.top_p}
    sampling["seed"] = args.seed
    with closing(TritonEndpoint(args.url, args.name)) as server:
        if args.content:
            pieces = stream_answer(server.client, args.content, sampling)
        else:
            local = LocalTokens(args.model_path) if args.model_path else None
            if args.chat is None:
                args.chat = local.has_chat_template if local else server.client.describe()["chat"]
            tokens = local or server.client
            (request,) = text_requests([args.prompt], [sampling], tokens, args.chat)
            pieces = stream_text(server.stream(request), tokens)
        for text in pieces:
            print(text, end="", flush=True)
    print()
    return 0


if __name__ == "__main__":
    run_script(main)

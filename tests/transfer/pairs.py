"""A prefiller and a decoder, and the words that a router would give them."""

import json

from halimede import SamplingParams
from tests.models.ranks import llm_on_threads
from tests.runner.driver import random_tokens
from tests.servers import wait_until

ONE = SamplingParams(max_tokens=1)
PARAMS = SamplingParams(temperature=0.8, seed=3, max_tokens=12, ignore_eos=True, logprobs=1)


def transfer_config(role, policy="recompute", **extra):
    extra = {"mooncake_protocol": "tcp", "bootstrap_port": 0} | extra
    config = {"kv_connector": "MooncakeConnector", "kv_role": role, "kv_connector_extra_config": extra}
    return json.dumps(config | {"kv_load_failure_policy": policy})


def prefiller(model, extra=None, **settings):
    return llm_on_threads(model, kv_transfer_config=transfer_config("kv_producer", **extra or {}), **settings)


def decoder(model, policy="fail", extra=None, **settings):
    return llm_on_threads(model, kv_transfer_config=transfer_config("kv_consumer", policy, **extra or {}), **settings)


def prompt(length, seed=0):
    return {"prompt_token_ids": random_tokens(length, seed)}


def prefill(llm, text, params=ONE, **options):
    return llm.generate(text, params, kv_transfer_params={"do_remote_decode": True}, **options)[0].kv_transfer_params


def split(first, second, text, params=PARAMS, **options):
    words = prefill(first, text, SamplingParams(max_tokens=1, n=params.n), **options)
    return second.generate(text, params, kv_transfer_params=words, **options)[0]


def wait_until_free(*llms):
    for llm in llms:
        wait_until(lambda llm=llm: llm.engine.stats().blocks_used == llm.engine.stats().kv_leases == 0, 20)

"""A tuner's worker whose matmul has candidates that misbehave. Its arguments are the worker's, and then their names."""

import os
import sys
import time

from halimede.kernels.gpu.choice import Candidate
from halimede.kernels.gpu.linear import floats
from halimede.runner.tuning import worker


def good(ops, segment, product):
    """Each row is summed in one order, however many there are."""
    sums = (product.x[:, None].double() * segment.weights.tensors["weights"]).sum(2)
    product.out.copy_(sums)


def slow(ops, segment, product):
    good(ops, segment, product)
    time.sleep(0.2)


def slow_for_many(ops, segment, product):
    (slow if len(product.x) > 16 else good)(ops, segment, product)


def slow_for_few(ops, segment, product):
    (good if len(product.x) > 16 else slow)(ops, segment, product)


def unsteady(ops, segment, product):
    """Right, and the fastest, but its last bit follows the number of rows."""
    good(ops, segment, product)
    product.out.mul_(1 + 2**-10 * (len(product.x) > 16))


def wrong(ops, segment, product):
    good(ops, segment, product)
    product.out[-1] *= 1.05


def lazy(ops, segment, product):
    product.out[:-1] = product.x[:-1].float() @ segment.weights.tensors["weights"].float().T


def raising(ops, segment, product):
    raise RuntimeError("no such instruction")


def crashing(ops, segment, product):
    os.abort()


def hanging(ops, segment, product):
    time.sleep(600)


if __name__ == "__main__":
    floats.UnquantizedLinear.candidates = lambda *_: [Candidate(name, globals()[name]) for name in sys.argv[3:]]
    worker.main()

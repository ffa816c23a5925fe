import asyncio

import pytest

from halimede.protocol.errors import ErrorKind, RequestError
from halimede.serving.gateway.models import Models


class Dying:
    """A Triton whose stub is killed while it has the question."""

    fixed = True

    async def models(self):
        return {"m": self}

    async def call(self, _):
        raise RequestError(ErrorKind.INTERNAL, "Stub process 'm_0_0' is not healthy.")
        yield


def test_a_model_that_cannot_describe_itself_is_unavailable():
    with pytest.raises(RequestError, match=r"^unavailable: .*not healthy"):
        asyncio.run(Models(Dying()).read())

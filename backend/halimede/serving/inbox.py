"""One call's messages from Triton, put back in order. See protocol/groups.py for how they can get out of it."""

import asyncio
from typing import Any

from halimede.protocol import groups, schema
from halimede.protocol.errors import ErrorKind, RequestError

GAP_SECONDS = 15.0  # after which a message that others have overtaken counts as lost

Message = bytes | schema.Response | RequestError


class Inbox(asyncio.Queue[Any]):
    def __init__(self) -> None:
        super().__init__()
        self._next = self._own = 0  # the numbers of the next to hand on, and of the next on the call's own stream
        self._early: dict[int, Message] = {}
        self._timer: asyncio.TimerHandle | None = None

    def own(self, message: bytes | RequestError) -> None:
        """Take what came on the call's own stream. With no number, it follows the one before it there."""
        if isinstance(message, bytes) and message.startswith(groups.NUMBERED):
            self._own, message = groups.read_numbered(message)
        self._own += 1
        self.place(self._own - 1, message)

    def place(self, number: int, message: Message) -> None:
        if number > self._next:
            self._early[number] = message
            self._timer = self._timer or asyncio.get_running_loop().call_later(GAP_SECONDS, self._give_up)
            return
        self.put_nowait(message)
        self._next = max(self._next, number + 1)
        if self._timer:
            self._timer.cancel()
            self._timer, early, self._early = None, self._early, {}
            for later in sorted(early):
                self.place(later, early[later])

    def _give_up(self) -> None:
        self.put_nowait(RequestError(ErrorKind.UNAVAILABLE, "a response was lost on its way from Triton"))

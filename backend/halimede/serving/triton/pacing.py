"""When a stream's next response is due.

A response costs about half a millisecond of CPU between the stub, the server and a client, which on a CPU host is
taken from the model. So a request's first and last responses go at once, and those between share a budget of responses
a second: the more streams there are, the more tokens each response holds. A group of streams counts as one.
"""

from dataclasses import dataclass, field

from halimede.config.host import cpu_count
from halimede.protocol.groups import Entry

RESPONSES_PER_CORE = 60  # a second: about 3% of that core
GAP_SECONDS = 0.025  # between a stream's responses, unless response_rate is set: too short for a reader to see
ENTRIES_PER_SECOND = 16_000  # of a group: about what one gateway process can write out
MAX_DELAY_SECONDS = 1.0


@dataclass(eq=False, slots=True)
class Flow:
    """The streams whose responses leave together: a group, or one stream alone."""

    group: str | None
    sent_at: float
    streams: int = 0
    entries: list[Entry] = field(default_factory=list)  # gathered for its next response


class Pacing:
    def __init__(self, response_rate: int | None) -> None:
        self._rate = response_rate or RESPONSES_PER_CORE * cpu_count()
        self._gap = 0 if response_rate else GAP_SECONDS
        self._groups: dict[str, Flow] = {}
        self._flows = 0

    def join(self, group: str | None, now: float) -> Flow:
        """For a stream that has had its first response."""
        flow = Flow(group, now)
        flow = self._groups.setdefault(group, flow) if group else flow
        self._flows += not flow.streams
        flow.streams += 1
        return flow

    def leave(self, flow: Flow) -> None:
        flow.streams -= 1
        if not flow.streams:
            self._flows -= 1
            self._groups.pop(flow.group or "", None)

    def due(self, flow: Flow) -> float:
        turn = self._flows / self._rate
        wait = max(self._gap, turn, flow.streams / ENTRIES_PER_SECOND) if flow.group else self._gap + turn
        return flow.sent_at + min(wait, MAX_DELAY_SECONDS)

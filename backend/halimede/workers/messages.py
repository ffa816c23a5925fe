"""All that crosses a link between node 0 and a rank."""

import numpy as np
from msgspec import Struct

from halimede.protocol.jobs import AnyJob, AnyResult
from halimede.protocol.media import StepImage
from halimede.protocol.step import Capabilities, DraftTokens, Footprint, StepPlan, StepResult

PROTOCOL = "halimede ranks 3"  # the number is the version of these messages


class Message(Struct, tag=True):
    pass


# A further node says hello on each of its ranks' links, and node 0 answers.


class Hello(Message):
    protocol: str
    node: int
    replica: int
    rank: int
    attempt: str
    identity: dict[str, str]


class Admission(Message):
    refusal: str | None = None
    final: bool = False  # trying again cannot help


# To a rank


class Start(Message):
    address: str | None  # at which its peers reach it. None stands for its link's own


class StoreAddress(Message):
    """Of torch.distributed's store. Rank 0 sends it, and the others are told."""

    host: str
    port: int


class RunStep(Message):
    plan: StepPlan


class StepMasks(Message):
    """For the rank that samples, after a masked plan."""

    masks: np.ndarray


class Propose(Message):
    plan: StepPlan
    masks: np.ndarray | None


class Encode(Message):
    key: bytes
    image: StepImage


class Forget(Message):
    keys: list[bytes]


class BeginJob(Message):
    number: int
    job: AnyJob


# From a rank


class Alive(Message):
    pass


class Ready(Message):
    capabilities: Capabilities
    footprint: Footprint


class Stepped(Message):
    result: StepResult


class Proposed(Message):
    tokens: DraftTokens


class Encoded(Message):
    key: bytes
    error: str | None


class JobEnded(Message):
    number: int
    error: str | None
    results: list[AnyResult]


class RankFailed(Message):
    """A rank's last word."""

    reason: str


ToRank = Start | StoreAddress | RunStep | StepMasks | Propose | Encode | Forget | BeginJob
FromRank = Alive | StoreAddress | Ready | Stepped | Proposed | Encoded | JobEnded | RankFailed

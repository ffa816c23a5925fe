"""Which LoRA adapter lies in each of a replica's slots. A sequence waits until its own is in one."""

from collections import deque
from dataclasses import dataclass, field

from halimede.engine.gate import Gate, run_job
from halimede.engine.scheduler import Scheduler
from halimede.engine.sequence import Sequence
from halimede.protocol.errors import ErrorKind, RequestError
from halimede.protocol.jobs import LoadAdapter
from halimede.protocol.request import Adapter, EngineOutput, EngineStats
from halimede.protocol.step import Executor


@dataclass(eq=False)
class _Slot:
    number: int
    digest: bytes = b""
    loading: bool = False
    closed: bool = False  # it takes no new sequence, since an earlier one waits for a slot
    users: set[Sequence] = field(default_factory=set)


class AdapterGate(Gate):
    def __init__(self, slots: int, scheduler: Scheduler, executor: Executor, _: EngineStats) -> None:
        self._scheduler, self._executor = scheduler, executor
        self._slots = [_Slot(number) for number in range(slots)]  # the least recently used first
        self._waiting: dict[Sequence, Adapter] = {}
        self._loaded: deque[tuple[_Slot, str | None]] = deque()
        self._changed = False

    def check(self, adapter: Adapter) -> list[list[str]]:
        """Has the ranks read an adapter and hold it against the model. Any thread may ask."""
        return run_job(self._executor, LoadAdapter(adapter.path, adapter.digest, slot=None))

    def holds(self, seq: Sequence) -> bool:
        if seq.adapter is None:
            return False
        slot = self._slot_of(seq.adapter)
        if slot and (seq in slot.users or not (slot.loading or slot.closed)):
            self._join(seq, slot)
            return False
        self._waiting[seq], self._changed = seq.adapter, True
        self._scheduler.wake()
        return True

    def poll(self) -> list[Sequence]:
        freed: list[Sequence] = []
        while self._loaded:  # all that waited for it go in together, or a load might serve just one
            slot, error = self._loaded.popleft()
            for seq, adapter in self._waiting.items():
                if adapter.digest == slot.digest:
                    freed.append(self._join(seq, slot))
                    if error:
                        seq.abort = RequestError(ErrorKind.INTERNAL, f"the adapter {adapter.name!r:.80}: {error}")
            slot.loading, slot.digest, self._changed = False, b"" if error else slot.digest, True
        if self._changed:
            self._changed = False
            freed += self._share_out(sorted(self._waiting.keys() - freed))
        for seq in freed:
            del self._waiting[seq]
        return freed

    def ended(self, seq: Sequence, output: EngineOutput) -> None:
        if seq.adapter:
            self._waiting.pop(seq, None)
            for slot in self._slots:
                slot.users.discard(seq)
            self._changed = True
            self._scheduler.wake()

    def _share_out(self, waiting: list[Sequence]) -> list[Sequence]:
        """In order of urgency. Each adapter that finds no free slot closes one, so that none waits for ever."""
        freed, starved = [], set()
        for each in self._slots:
            each.closed = False
        for seq in waiting:
            adapter = self._waiting[seq]
            if slot := self._slot_of(adapter):
                freed += [] if slot.loading or slot.closed else [self._join(seq, slot)]
            elif adapter.digest not in starved:
                others = [each for each in self._slots if not (each.loading or each.closed)]
                if (slot := min(others, key=lambda each: len(each.users), default=None)) and not slot.users:
                    self._load(slot, adapter)
                elif slot:
                    starved.add(adapter.digest)
                    slot.closed = True
        return freed

    def _load(self, slot: _Slot, adapter: Adapter) -> None:
        def done(error: str | None, _: object) -> None:
            self._loaded.append((slot, error))
            self._scheduler.wake()

        slot.digest, slot.loading = adapter.digest, True
        self._executor.begin(LoadAdapter(adapter.path, adapter.digest, slot.number), done)

    def _slot_of(self, adapter: Adapter) -> _Slot | None:
        return next((slot for slot in self._slots if slot.digest == adapter.digest), None)

    def _join(self, seq: Sequence, slot: _Slot) -> Sequence:
        slot.users.add(seq)
        seq.sampling.adapter = slot.number
        self._slots.remove(slot)
        self._slots.append(slot)
        return seq

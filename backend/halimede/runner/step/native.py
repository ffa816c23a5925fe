"""A native family's forward pass on one rank: its stage of the pipeline, and the gather of its logits."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from halimede.kernels.backend import Body, Forwarded
from halimede.kernels.batch import StepContext
from halimede.kernels.linear import Rows
from halimede.kernels.ops import Ops
from halimede.models.decoder import Decoder
from halimede.parallel.state import Communicator
from halimede.protocol.step import StepPlan
from halimede.runner.model import CompiledModel, ModelOutput, Taps
from halimede.runner.step.batch import BatchWriter, StagedWriter
from halimede.runner.step.sampling import Picks
from halimede.runner.step.state import RunnerState

if TYPE_CHECKING:
    from halimede.runner.step.graphs import Graphs


class CompiledDecoder(CompiledModel):
    def __init__(
        self,
        decoder: Decoder,
        writer: BatchWriter,
        communicator: Communicator | None,
        cache: Tensor,
        taps: Taps,
        graphed: bool,
    ) -> None:
        self._decoder, self._writer, self.caches = decoder, writer, [cache]
        # A device's larger graphs hold the body alone, so there the last layer stays in it.
        code = _Stage(decoder, communicator, taps, defer=not isinstance(writer, StagedWriter))
        peers = communicator if decoder.parallel.tp_size > 1 else None
        self._forward = decoder.kernels.compile(code, cache, peers)
        self._graphs: Graphs | None = None
        if graphed:
            from halimede.runner.step import graphs  # it brings in Triton

            self._graphs = graphs.Graphs(
                decoder.kernels, writer, code, cache, peers, decoder.parallel.last and not decoder.checkpoint.pooling
            )

    def forward(self, plan: StepPlan, state: RunnerState, picks: Picks) -> ModelOutput:
        if not len(plan):
            return ModelOutput(iter(()))
        padding = self._graphs.padding_for(plan, self._decoder.sees_ahead) if self._graphs else None
        context = self._writer.write(plan, state, padding)
        if self._decoder.matrices.loras:
            self._writer.write_adapters(plan, state)
        self._decoder.begin_step(plan)
        if self._graphs and padding and self._graphs.has_head(padding):
            return self._graphs.run_with_head(padding, context, picks, self._decoder.parallel.samples)
        forwarded = self._graphs.run(padding, context) if self._graphs and padding else self._forward(context)
        return ModelOutput(self._logits(forwarded, context, picks), forwarded.outputs)

    def _logits(self, forwarded: Forwarded, context: StepContext, picks: Picks) -> Iterator[Tensor]:
        most = self._writer.limits.logit_rows
        for start in range(0, len(picks.indices), most):
            indices = picks.indices[start : start + most]
            self._writer.pick(indices)
            assert forwarded.head
            yield forwarded.head(StepContext(context.tokens, context.sequences, len(indices), picks.greedy))


class _Stage:
    """The code that is compiled."""

    def __init__(self, decoder: Decoder, communicator: Communicator | None, taps: Taps, defer: bool) -> None:
        self._decoder, self._communicator, self._taps, self._defer = decoder, communicator, taps, defer
        kernels, config, parallel = decoder.kernels, decoder.config, decoder.parallel
        self._gathers = parallel.last and parallel.tp_size > 1 and not decoder.checkpoint.pooling
        earlier = {layer for layer in (*taps.layers, decoder.layers.start) if layer <= decoder.layers.start}
        self._received = {  # the stage's input, and the taps of the stages before
            layer: kernels.buffer(kernels.batch.max_tokens, config.hidden_width)
            for layer in sorted(earlier)
            if not parallel.first
        }
        self._gathered = kernels.buffer(len(kernels.batch.logits_indices) if self._gathers else 0, config.vocab_size)

    def __call__(self, ops: Ops[Rows]) -> Body[Rows]:
        decoder, communicator = self._decoder, self._communicator
        layers, parallel, tapped = decoder.layers, decoder.parallel, self._taps.layers
        inputs = {layer: ops.wrap(rows) for layer, rows in self._received.items()}
        for rows in inputs.values():
            assert communicator
            ops.call(communicator.receive, rows)
        x = decoder.embed(ops) if parallel.first else inputs.pop(layers.start)
        if layers.start in tapped:
            inputs[layers.start] = ops.scale(x, 1)  # a copy, since the first layer adds to x
        wanted = [layer for layer in layers if layer + 1 in tapped or (layer == layers[-1] and not parallel.last)]
        body = decoder.forward(ops, x, wanted, self._defer)
        inputs |= {layer + 1: rows for layer, rows in zip(wanted, body.outputs, strict=True)}
        if communicator and not parallel.last:
            for layer in sorted(inputs):
                ops.call(communicator.send, inputs[layer])
            return Body()
        combine = self._taps.combine
        body.outputs = [combine(ops, [inputs[layer] for layer in tapped])] if combine else []
        return Body(body.outputs, partial(self._gather, body.head)) if self._gathers and body.head else body

    def _gather(self, head: Callable[[Ops[Rows]], Rows], ops: Ops[Rows]) -> Rows:
        communicator, samples = self._communicator, self._decoder.parallel.samples
        assert communicator
        part, whole = head(ops), ops.wrap(self._gathered)
        ops.call(lambda part, whole: communicator.gather(part, whole if samples else None), part, whole)
        return whole

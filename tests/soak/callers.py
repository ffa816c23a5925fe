"""The ways in which the soak sends a request. Each reads its stream to the very end, so that a second ending shows."""

import json
import time
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection

import grpc
import numpy as np
from tritonclient.grpc import service_pb2 as messages
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from halimede.protocol import wire

PATIENCE = 300  # seconds without an end, after which a request counts as lost
STATUS = {400: "invalid_argument", 429: "overloaded", 503: "unavailable", 504: "deadline_exceeded"}


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    endings: list = field(default_factory=list)  # "success", "left", or an error's kind
    detail: str = ""

    def fail(self, kind, detail):
        self.endings.append(kind)
        self.detail = detail

    def extend(self, tokens):
        if self.endings and tokens:
            self.fail("tokens after the end", "")
        self.tokens += tokens


class Callers:
    """`leave` abandons a stream after its first tokens, and `stall` stops reading it for that many seconds."""

    def __init__(self, server, model):
        self._port, self._model = server.port, model
        self.channel = grpc.insecure_channel(server.grpc)
        self._stub = GRPCInferenceServiceStub(self.channel)

    def triton(self, prompt, options, leave=False, stall=0):
        return self.triton_many([(prompt, options)], leave, stall)[0]

    def triton_many(self, cases, leave=False, stall=0):
        """The token form, all on one stream."""
        answers = [Answer() for _ in cases]
        requests = (self._request(str(index), *case) for index, case in enumerate(cases))
        stream = self._stub.ModelStreamInfer(requests, PATIENCE)
        try:
            for count, response in enumerate(stream):
                result = response.infer_response
                answer = answers[int(result.id or 0)]
                if response.error_message:
                    answer.fail(wire.decode_error(response.error_message).kind.value, response.error_message)
                    continue
                outputs = dict(zip((out.name for out in result.outputs), result.raw_output_contents, strict=True))
                answer.extend(np.frombuffer(outputs["OUTPUT_IDS"], np.int64).tolist())
                if any(outputs["IBIS_EOS_ATTR"][:8]):
                    answer.endings.append("success")
                elif leave:
                    stream.cancel()
                    answer.endings.append("left")
                    break
                time.sleep(0 if count else stall)
        except grpc.RpcError as error:
            for answer in answers:
                if not answer.endings and error.code() is not grpc.StatusCode.DEADLINE_EXCEEDED:
                    answer.fail("connection lost", error.details())
        return answers

    def gateway(self, prompt, options, leave=False, stall=0, stream=True):
        answer, body = Answer(), {"prompt": prompt, "stream": stream, "return_token_ids": True, **options}
        with closing(HTTPConnection("127.0.0.1", self._port, timeout=PATIENCE)) as link:
            try:
                link.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
                response = link.getresponse()
                if response.status != 200:
                    answer.fail(STATUS.get(response.status, f"HTTP {response.status}"), response.read().decode())
                    return answer
                time.sleep(stall)
                lines = (line[6:] for line in response if line.startswith(b"data: {")) if stream else [response.read()]
                for event in map(json.loads, lines):
                    if "error" in event:
                        answer.fail(event["error"]["code"], event["error"]["message"])
                    for choice in event.get("choices", ()):
                        answer.extend(choice.get("token_ids") or [])
                        if choice["finish_reason"]:
                            answer.endings.append("success")
                    if leave and not answer.endings:
                        answer.endings.append("left")
                        break
            except TimeoutError:
                pass
            except OSError as error:
                answer.fail("connection lost", repr(error))
        return answer

    def _request(self, name, prompt, options):
        request, text = messages.ModelInferRequest(model_name=self._model, id=name), json.dumps(options).encode()
        request.inputs.add(name="INPUT_IDS", datatype="INT64", shape=[1, len(prompt)])
        request.inputs.add(name="sampling_parameters", datatype="BYTES", shape=[1])
        request.raw_input_contents.extend(
            [np.array(prompt, np.int64).tobytes(), len(text).to_bytes(4, "little") + text]
        )
        return request

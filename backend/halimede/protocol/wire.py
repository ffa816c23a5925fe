"""The schema's requests, responses and errors, as Triton carries them."""

from pydantic_core import to_json

from halimede.protocol import large_json
from halimede.protocol.errors import ErrorKind, InvalidRequest, RequestError
from halimede.protocol.schema import INPUT_NAME, REQUESTS, VERSION, AnyRequest, Response
from halimede.protocol.validation import read_object, validate


def encode_request(request: AnyRequest) -> bytes:
    return to_json({"version": VERSION, "op": request.op, **request.model_dump(exclude_unset=True, by_alias=True)})


def decode_request(data: bytes | str) -> AnyRequest:
    values = read_object(data, INPUT_NAME)
    version, op = values.pop("version", None), values.get("op")
    if version != VERSION:
        raise InvalidRequest("version", f"this server speaks version {VERSION} (got {version!r:.40})")
    if not isinstance(op, str) or op not in REQUESTS:
        raise InvalidRequest("op", f"must be one of {', '.join(REQUESTS)} (got {op!r:.40})")
    return validate(REQUESTS[op], values)


def encode_response(response: Response) -> bytes:
    return large_json.dumps({"version": VERSION, **response})


def decode_response(data: bytes) -> Response:
    response = large_json.loads(data)
    if (version := response.pop("version", None)) != VERSION:
        raise RequestError(ErrorKind.INTERNAL, f"the server speaks version {version}, and this client {VERSION}")
    return response


def decode_error(text: str) -> RequestError:
    """The RequestError whose text this is. Any other text is Triton's own."""
    head, _, rest = text.partition(": ")
    kind = next((kind for kind in ErrorKind if kind.value == head), None)
    if kind is None:
        gone = any(words in text for words in ("unknown model", "not ready", "no available versions", "is stopping"))
        return RequestError(ErrorKind.UNAVAILABLE if gone else ErrorKind.INTERNAL, text)
    field, found, message = rest.partition(": ")
    return InvalidRequest(field, message) if kind is ErrorKind.INVALID and found else RequestError(kind, rest)

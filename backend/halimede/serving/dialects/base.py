"""What every dialect is."""

from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

from halimede.protocol import schema, validation
from halimede.protocol.errors import RequestError

Request = TypeVar("Request", bound=schema.AnyRequest)
Written = TypeVar("Written")


class Dialect(ABC, Generic[Request, Written]):
    """One request. Its constructor parses, and raises InvalidRequest."""

    request: Request
    names: dict[str, str]  # the caller's name for each field of the schema that it knows by another

    @abstractmethod
    def write(self, response: schema.Response) -> Written:
        """Called for each response, in order."""

    def parse(self, kind: type[Request], fields: dict[str, Any]) -> None:
        try:
            self.request = validation.validate(kind, fields)
        except RequestError as error:
            raise error.renamed(self.names) from None

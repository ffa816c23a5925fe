"""vLLM's routes for loading and unloading LoRA adapters."""

from pydantic_core import to_json

from halimede.protocol import schema
from halimede.protocol.errors import InvalidRequest
from halimede.serving.dialects.fields import meant
from halimede.serving.dialects.http import HttpDialect, Json


class AddAdapter(HttpDialect[schema.AdapterRequest]):
    paths = ("/v1/load_lora_adapter",)
    changes_models = True
    outcome = "added"

    def __init__(self, body: Json, model: str) -> None:
        self.names, body = {}, meant(body)
        self.parse(schema.AdapterRequest, self.fields(body))

    def fields(self, body: Json) -> Json:
        if "lora_path" not in body:
            raise InvalidRequest("lora_path", "is required")
        return body

    def write(self, response: schema.Response) -> bytes:
        return to_json(f"Success: LoRA adapter '{self.request.lora_name}' {self.outcome} successfully.")


class RemoveAdapter(AddAdapter):
    paths = ("/v1/unload_lora_adapter",)
    outcome = "removed"

    def fields(self, body: Json) -> Json:
        if "lora_path" in body:
            raise InvalidRequest("lora_path", "is not supported")
        return {name: value for name, value in body.items() if name != "lora_int_id"}

"""The package's optional parts, and what to tell a user who lacks one."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

MODULES = {
    "gateway": ("fastapi", "starlette", "uvicorn", "opentelemetry"),
    "engine": ("torch", "numba", "llvmlite", "safetensors", "PIL", "filelock"),
    "video": ("av",),
    "mooncake": ("mooncake", "aiohttp", "vllm_router"),
}


class MissingExtra(ModuleNotFoundError):
    def __init__(self, module: str, extra: str) -> None:
        super().__init__(
            f"this needs {module}, which comes with Halimede's extra [{extra}]: "
            f"run `pip install '.[{extra}]'` in a checkout, or see docs/install.md",
            name=module,
        )


def require(extra: str) -> None:
    """Raises MissingExtra now, for work whose imports come late or in another process."""
    for module in (*MODULES["gateway"], *(() if extra == "gateway" else MODULES["engine"]), *MODULES.get(extra, ())):
        if find_spec(module) is None:
            raise MissingExtra(module, extra)


def require_torch() -> None:
    """The engine imports it only after a model has been downloaded."""
    if find_spec("torch") is None:
        raise MissingExtra("torch", "engine")


@contextmanager
def naming_extras() -> Iterator[None]:
    """Turns the failed import of an optional module into MissingExtra."""
    try:
        yield
    except MissingExtra:
        raise
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        for extra, modules in MODULES.items():
            if module in modules:
                raise MissingExtra(module, extra) from None
        raise

"""Lets Triton 3.6's interpreter run under numpy 2.4 and later, as GPU hosts have them."""

from functools import cache
from typing import Any

import triton


@cache
def mend_interpreter() -> None:
    """It calls `int` on an array of one element for a loop's bound, which numpy now refuses."""
    if not triton.__version__.startswith("3.6."):
        return
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def mended(tensor: type, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda value: int(value.handle.data.item()))

    interpreter._patch_lang_tensor = mended

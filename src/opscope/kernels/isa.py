"""Which instruction set the kernels use. `torch` stands for no native code at all."""

import os

from opscope.errors import InputError
from opscope.kernels import _native


def usable_isas() -> list[str]:
    """List the choices on this CPU, fastest first."""
    return [*_native.isas(), "torch"]


def chosen_isa() -> str:
    usable = usable_isas()
    asked = os.environ.get("OPSCOPE_ISA", "")
    isa = asked.strip().lower() or usable[0]
    if isa not in usable:
        raise InputError(
            f'OPSCOPE_ISA: "{asked}" is not a choice on this CPU; use one of {", ".join(usable)}'
        )
    return isa

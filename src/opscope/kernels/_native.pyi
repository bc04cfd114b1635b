_Dims = tuple[int, ...]

def summarise(
    address: int,
    dtype: int,
    shape: _Dims,
    strides: _Dims,
    threads: int,
    seen: dict[int, bytes] | None,
    /,
) -> bytes:
    """Return one SUMMARY record. Values already in `seen` cost only a pass for their checksum."""

def probe(address: int, dtype: int, shape: _Dims, strides: _Dims, /) -> int:
    """Hash about 16 values spread over the tensor."""

def gather(address: int, dtype: int, shape: _Dims, strides: _Dims, /) -> bytes:
    """Copy the values in row-major order."""

def isas() -> list[str]:
    """List the instruction sets that this CPU can run, fastest first."""

def start(isa: str, /) -> None:
    """Choose the instruction set, and look for torch's OpenMP runtime."""

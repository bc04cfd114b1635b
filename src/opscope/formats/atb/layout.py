"""The names of the folders and files in the tree."""

import re
from typing import Any, NamedTuple

ROOT = "atb_dump_data"
STATISTICS = "statistic.csv"
PARAMETERS = "op_param.json"

PROCESS_FOLDER = re.compile(r"([0-9]{1,9})_([0-9]{1,18})")
ROUND_FOLDER = re.compile(r"[0-9]{1,18}")
OP_FOLDER = re.compile(r"([0-9]{1,18})_(.*)", re.DOTALL)
OP_ID = re.compile(r"[0-9]{1,18}(_[0-9]{1,18}){0,99}")
TENSOR_FILE = re.compile(r"(in|out)tensor([0-9]{1,9})\.bin")

Row = dict[str, Any]


class Slot(NamedTuple):
    """One tensor's place in a round folder."""

    op: str  # the op's folder, as "2_Block/0_Linear"
    side: str  # "input" or "output"
    number: int

    @property
    def file_name(self) -> str:
        return f"{'in' if self.side == 'input' else 'out'}tensor{self.number}.bin"

    @property
    def file(self) -> str:
        return f"{self.op}/{'before' if self.side == 'input' else 'after'}/{self.file_name}"


def id_and_names(op_folder: str) -> tuple[str, list[str]]:
    """Split "2_Block/0_Linear" into "2_0" and the two names."""
    parts = [part.partition("_") for part in op_folder.split("/")]
    return "_".join(part[0] for part in parts), [part[2] for part in parts]


def safe_name(name: str) -> str:
    """Keep only what a path, msprobe's path check and an unquoted spreadsheet cell all allow."""
    safe = re.sub(r"[^A-Za-z0-9_.]", "_", name)[:64] or "Op"
    # msprobe finds a file by the last mention of the root folder in its path.
    return safe.replace(ROOT, ROOT.upper())

"""Writes the op folders of one round folder: .bin files or their stubs, and op_param.json."""

from collections.abc import Hashable
from pathlib import Path

from opscope.formats.atb import binfile
from opscope.formats.atb.dtypes import BY_NAME, UNDEFINED
from opscope.formats.atb.layout import PARAMETERS
from opscope.formats.atb.output import Content, Output
from opscope.formats.atb.placed import PlacedOp, PlacedTensor
from opscope.store.run import RunFolder


class OpFiles:
    def __init__(self, folder: Path, store: RunFolder, output: Output) -> None:
        self._folder = folder
        self._store = store
        self._output = output
        self._made: dict[str, Path] = {}

    def write_parameters(self, op: PlacedOp) -> None:
        text = op.row["arguments"]
        if text and text != "{}":
            file = self._file(f"{op.place.folder}/{PARAMETERS}")
            self._output.share(file, _model_place(op, PARAMETERS), text, lambda: [text.encode()])

    def write_tensors(self, tensors: list[PlacedTensor], filter_levels: dict[str, int]) -> None:
        """Write each tensor, or a stub where the filter level of its layer asks for one."""
        holders: dict[Hashable, str] = {}
        for tensor in tensors:
            row, op, name = tensor.row, tensor.op, tensor.slot.file_name
            level = filter_levels.get(op.place.layer, 0)
            is_kernel = op.row["kernel"] is not None
            values = (row["payload"], row["dtype"], tuple(row["shape"]), tuple(row["view"] or ()))
            if row["payload"] is None or (is_kernel and level == 2):
                self._write_stub(tensor, name)
            elif is_kernel or not level:
                self._write_values(tensor, values)
            elif holder := holders.get((op.place.layer, values)):
                self._write_stub(tensor, holder)
            else:
                holders[op.place.layer, values] = f"{op.place.id}_{name}"
                self._write_values(tensor, values)

    def _write_values(self, tensor: PlacedTensor, values: Hashable) -> None:
        def content() -> Content:
            data = self._store.payload(tensor.row)
            dtype = BY_NAME.get(tensor.row["dtype"], UNDEFINED)
            return [binfile.data_header(dtype, tensor.row["shape"], data.size), data.data]

        place = _model_place(tensor.op, tensor.slot.file_name)
        self._output.share(self._file(tensor.slot.file), place, values, content)

    def _write_stub(self, tensor: PlacedTensor, refers_to: str) -> None:
        dtype = BY_NAME.get(tensor.row["dtype"], UNDEFINED)
        stub = binfile.stub(dtype, tensor.row["shape"], refers_to)
        place = _model_place(tensor.op, tensor.slot.file_name)
        self._output.share(self._file(tensor.slot.file), place, stub, lambda: [stub])

    def _file(self, name: str) -> Path:
        folder, _, file_name = name.rpartition("/")
        return self._subfolder(folder) / file_name

    def _subfolder(self, name: str) -> Path:
        if name not in self._made:
            parent, _, own_name = name.rpartition("/")
            folder = (self._subfolder(parent) if parent else self._folder) / own_name
            folder.mkdir(exist_ok=True)
            self._made[name] = folder
        return self._made[name]


def _model_place(op: PlacedOp, file_name: str) -> Hashable:
    # Above the layers, ids go on growing for as long as a round does.
    if op.is_loose_kernel:
        return op.row["path"], op.row["kernel"], file_name
    return op.place.folder, file_name

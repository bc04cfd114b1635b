"""What every public result can do in a notebook."""

from typing import TYPE_CHECKING, Any

from opscope.errors import InputError

if TYPE_CHECKING:
    import pyarrow as pa

    from opscope.report.page.cards import Section


class Displayed:
    def _section(self) -> "Section":
        raise NotImplementedError

    def _records(self) -> "list[dict[str, Any]] | pa.Table":
        raise NotImplementedError

    def _repr_html_(self) -> str:
        from opscope.report.page.document import fragment

        return fragment(self._section())

    def to_pandas(self) -> Any:
        """Return the result's table as a pandas DataFrame."""
        try:
            import pandas
        except ImportError:
            raise InputError("to_pandas needs pandas; run `pip install pandas`") from None
        records = self._records()
        return pandas.DataFrame(records) if isinstance(records, list) else records.to_pandas()

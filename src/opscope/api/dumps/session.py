"""Joins a tracker, its subscribers and a run folder, from the start of a recording to its end."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

from opscope.api.running.options import Options
from opscope.ops.roots import Roots
from opscope.ops.selector import parse_selectors
from opscope.ops.tracker import Tracker
from opscope.store.recording import Mirror, Recording
from opscope.store.run import RunFolder
from opscope.store.writer import RunWriter
from opscope.values.dump import Dump

if TYPE_CHECKING:
    from opscope.values.nan.watch import Watch


class Session:
    def __init__(self, roots: Roots, folder: Path, options: Options) -> None:
        self._options, self._roots = options, roots
        # Set by `stop`: whatever was asked for by name and never turned up.
        self.unmatched: list[str] = []
        make_mirror = self._atb_mirror if options.format == "atb" else None
        self.recording = Recording(folder, options.kind, options.max_bytes, make_mirror)

        settings = options.settings()
        self._live = None
        if options.config is not None:
            # Imported here, like the ATB writer below, since most dumps do without.
            from opscope.values.live import LiveSettings

            self._live = LiveSettings(Path(options.config), self.recording, self._on_begin)
        self._settings = self._live.current if self._live else lambda: settings
        self.dump = Dump(self.recording, roots, self._settings, is_live=self._live is not None)

        self.watch: Watch | None = None
        if options.until_nan:
            from opscope.values.nan import watch

            self.watch = watch.Watch(
                self.recording, roots, self.dump.describe_model, parse_selectors(options.ignore)
            )

        self._tracker = Tracker(roots, [self.watch or self.dump])

    def start(self) -> None:
        if not self._options.is_supervised and (overruled := self._options.overruled()):
            self.recording.notice(overruled)
        if self._live:
            self._live.watch()
        self._tracker.attach()
        if self.watch:
            self.watch.scaling.attach()
            self._tracker.watch_outside(self.watch)

    def wants_backward(self) -> bool:
        return self.watch is not None or self._settings().backward

    def stop(self) -> None:
        """Detach from everything. When this returns, all that was recorded is on disk."""
        self._tracker.detach()
        try:
            if self.watch:
                self.watch.scaling.detach()
                self.watch.close()
            self.unmatched = self.dump.close()
            # The command that started this process knows what the others matched, and says it.
            is_left_to_command = self._options.is_supervised and self._live is None
            for problem in () if is_left_to_command else self.unmatched:
                self.recording.notice(problem)
        except Exception as fault:
            self.recording.abort(fault)
        finally:
            if self._live:
                self._live.close()
            self.recording.close()

    def _on_begin(self) -> None:
        # ATB's users look for this folder to see that the dump is awake.
        if self._options.format == "atb":
            with contextlib.suppress(OSError):
                out = Path(self._options.atb_folder or self.recording.folder)
                (out / "atb_dump_data" / "data").mkdir(parents=True, exist_ok=True)

    def _atb_mirror(self, writer: RunWriter) -> Mirror:
        from opscope.formats.atb import AtbWriter

        out = Path(self._options.atb_folder or writer.folder)
        return AtbWriter(out, RunFolder(writer.folder), writer.rank, writer.budget.spend).write

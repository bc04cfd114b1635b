"""The installed version of opscope."""

from importlib.metadata import version

VERSION = version("opscope")

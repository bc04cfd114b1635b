"""How much the reader takes before it refuses a file (docs/files.md)."""

MAX_DATA_BYTES = 256_000_000
MAX_ROWS = 5_000_000
MAX_COLUMNS = 10_000
MAX_JSON_BYTES = 4_000_000
# The YAML parser is pure Python, and needs seconds for this much.
MAX_YAML_BYTES = 256_000
MAX_VALUES = 100_000
MAX_NESTING = 64
MAX_TITLE_ROWS = 20

TOO_DEEP = f"nested more than {MAX_NESTING} levels deep, which is the limit; flatten it"
TOO_LONG = f"more than {MAX_ROWS:,} rows, which is the limit; give a part of it"

"""The HTML page: what it can show (`cards`), and how that is drawn."""

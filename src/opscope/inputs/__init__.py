"""Users' models, data sets and config files."""

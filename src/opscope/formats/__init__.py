"""Other tools' files, to and from our tables."""

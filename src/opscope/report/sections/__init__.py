"""Each kind of result, as a section of the HTML page."""

"""`report`: any run or result as one HTML page."""

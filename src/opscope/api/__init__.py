"""What joins the areas: the public functions, and attaching to unmodified programs."""

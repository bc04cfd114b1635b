"""What ops computed: the dump and its statistics."""

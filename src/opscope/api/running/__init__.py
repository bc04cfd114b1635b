"""Running a command's TARGET, and attaching to a program that knows nothing of opscope."""

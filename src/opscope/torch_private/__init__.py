"""Every private torch API that opscope uses. tests/test_torch_private.py names any that breaks."""

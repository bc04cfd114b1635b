# The original's modules, and what numpy_port.py calls their outputs.
encoder.layer.*.attention: blk.*.attn
encoder.layer.*.intermediate.dense: blk.*.up
encoder.layer.*.intermediate.intermediate_act_fn: blk.*.gelu
encoder.layer.*: blk.*.out

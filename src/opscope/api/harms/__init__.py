"""`inspect --recipe`: the harm that a recipe does to each GEMM."""

"""What `freeze` adds to `convert`: flat read-only weights, fused blocks, and compiling."""

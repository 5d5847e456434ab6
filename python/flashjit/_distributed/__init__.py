"""What flashjit.distributed is made of."""

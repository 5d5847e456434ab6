"""libflashjit.so, through its C interface."""

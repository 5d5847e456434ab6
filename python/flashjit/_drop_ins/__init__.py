"""Other libraries' interfaces, on top of `attention` and `decode`."""

"""What a rank does between its launch and its first request: check its device, size its cache and test itself."""

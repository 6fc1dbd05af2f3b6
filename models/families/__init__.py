"""One module a family. Only the registry imports them."""

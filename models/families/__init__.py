"""One module or package a family. Only the registry imports them."""

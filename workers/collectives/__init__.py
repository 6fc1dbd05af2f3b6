"""How the ranks of a replica exchange plans and tensors."""

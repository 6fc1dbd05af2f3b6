"""LoRA adapters: their files, and their arithmetic on one rank."""

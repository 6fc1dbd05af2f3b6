"""What a family provides. The gateway uses `prompter`, the ranks use `model`, and `prompt` travels between."""

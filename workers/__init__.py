"""The engine: one replica of one model, on one or more ranks. It runs without Ray or gRPC."""

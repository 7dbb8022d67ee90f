"""Run a model: load, tokenise, pack, capture, score, generate and store."""

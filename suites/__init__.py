"""What is asked of a model, and how its replies are scored."""

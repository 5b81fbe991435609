"""What is worked out from a graph once, outside the training step."""

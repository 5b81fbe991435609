"""The objective, the training loop and the export of draws. Nothing here knows a method."""

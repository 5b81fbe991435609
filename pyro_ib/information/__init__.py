"""Information figures that say what they are."""

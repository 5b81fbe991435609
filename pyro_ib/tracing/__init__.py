"""What any model and guide say about themselves through their traces. It knows no particular method."""

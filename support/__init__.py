"""What a first reading can skip: the details behind the top-level files, by owner."""

"""What providers share about operators: schemas, attribute decoding and geometry. Never arithmetic."""

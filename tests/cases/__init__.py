"""Small models at the corners of the specification, with outputs that independent implementations settled."""

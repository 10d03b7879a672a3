"""What operators lower to: tensors, and the scalar expressions that define their elements."""

"""One module per operator family: its signature, checks, shape rule, lowering and array-API reference."""

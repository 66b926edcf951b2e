"""Reading the tensors of a model by name, from wherever it is kept. Nothing here imports torch."""

"""The index tensors that the input pipeline computes, so that a model has only static-shape ops."""

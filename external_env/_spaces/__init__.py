"""Gymnasium spaces as every package uses them: flattened, checked, sampled and written as JSON."""

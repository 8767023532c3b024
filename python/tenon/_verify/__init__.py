"""What `tenon verify` does: check each call of a model, or compare its activations with a judge's."""

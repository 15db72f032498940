"""The models that are trained: our Llama, and those of Transformers."""

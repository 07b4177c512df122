"""Hugging Face checkpoints. torch and safetensors are imported only when tensors are read."""

"""The adapters for Hugging Face models; see docs/transformers.md."""

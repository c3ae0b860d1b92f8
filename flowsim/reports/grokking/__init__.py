"""The report on a study of transformers."""

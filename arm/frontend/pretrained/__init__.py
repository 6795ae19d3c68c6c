"""Models from Hugging Face, by way of `transformers`, which only hub.py and processor.py load."""

"""What a trained extractor is asked. Each answer is the content of a JSON file."""

"""What the applications share: batches, files, SQLite and pretrained models."""

"""A local page for listening to a recording, and correcting its turns and words."""

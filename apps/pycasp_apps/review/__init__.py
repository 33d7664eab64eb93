"""A local page for listening to turns and correcting them."""

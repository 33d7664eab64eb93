"""The user's own Python, lowered from its syntax tree into our templates."""

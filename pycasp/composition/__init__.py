"""Keeping data on a device between components (Gonina's thesis, chapter 6). It knows no model."""

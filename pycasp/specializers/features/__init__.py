"""The front end: power spectra, filter banks and cepstra."""

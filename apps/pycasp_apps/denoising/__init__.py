"""A Wiener filter for steady noise, behind `pycasp denoise`."""

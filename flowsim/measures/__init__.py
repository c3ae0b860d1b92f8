"""Shares, purity, commitment and spectra: arrays in, arrays out."""

"""The mathematics of tidemill: arrays in, arrays out."""

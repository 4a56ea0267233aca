"""The Python API. Users import its names from `tidemill`."""

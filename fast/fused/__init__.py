"""Imitations of the statistics that the environments keep."""

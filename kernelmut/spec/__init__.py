"""Descriptions of what is to be run: targets, probes, protocols and allowances. Nothing here needs torch."""

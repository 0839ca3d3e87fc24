"""Hosts are the patches that several fixes share. Each runs the steps that fixes add to its stages."""

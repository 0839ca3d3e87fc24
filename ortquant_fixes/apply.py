"""Importing this module installs the fixes."""

from ortquant_fixes import install

install()

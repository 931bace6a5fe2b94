"""Reads files, folders, Hub data sets and Python objects as records, without interpreting their columns."""

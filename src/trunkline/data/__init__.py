"""Reads data files as rows, and turns rows into token ids."""

"""Builds the HTML report of a run, and diagnoses common training problems."""

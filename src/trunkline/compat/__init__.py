"""Translators from other libraries' spellings."""

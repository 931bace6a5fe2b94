"""The validated options of every trainer and command, with one file for each method. Nothing here imports torch."""

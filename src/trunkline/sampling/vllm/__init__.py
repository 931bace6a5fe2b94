"""Sampling with vLLM, through servers or in this process."""

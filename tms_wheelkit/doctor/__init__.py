"""Diagnosis of this machine's CUDA set-up."""

"""Findings, and their text, JSON, GitHub and Markdown forms."""

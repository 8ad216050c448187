"""Build wheels from source: plan the jobs, compile on one of two backends, and finish the wheels."""

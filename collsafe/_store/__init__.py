"""The protocol over the job's store. Nothing here imports torch: it reaches that through ``operations``."""

"""Services for a running job: atomic writes, resumable state, cluster workers, processes, memory and progress."""

"""Where engines run: a thread of this process, workers, the keep-alive daemon, Ray, or a server."""

"""Everything that touches a GPU. It runs only inside a worker process."""

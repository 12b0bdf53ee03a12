"""What a running job needs: budget, retries, concurrency, progress and cancellation."""

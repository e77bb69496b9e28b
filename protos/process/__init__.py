"""What every Moesaic process needs: logs, sockets and signs of progress."""

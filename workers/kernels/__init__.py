"""One small set of operations, with a plain torch back end and a tuned CPU back end."""

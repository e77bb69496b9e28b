"""HTTP connections and calls, whatever their route."""

"""Load under random faults and bad requests. No stream may be lost, changed or blamed, and nothing may leak."""

"""Reading a checkpoint's config.json."""

"""Guessing a sequence's next tokens, so that one step can make several. `step.Draft` says why that changes no bit."""

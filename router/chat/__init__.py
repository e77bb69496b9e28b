"""Conversations: rendering them, constraining the answer, and splitting it into thoughts, text and tool calls."""

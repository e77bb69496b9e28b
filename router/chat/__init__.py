"""What all chat formats share: their interface, rendering a conversation, and the parts of parsers and grammars."""

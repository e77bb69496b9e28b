"""What a checkpoint's configs say of its quantization. Each maker of formats has a module."""

"""Find devices, and give lanes their buffers, streams and events."""

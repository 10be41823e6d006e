"""Find devices, and give each lane (a pipeline of work on one device) its buffers, streams and events."""

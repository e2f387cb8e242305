"""The process that owns every request's state. It sees no text and imports no tensor library."""

"""Speculation. A draft is kept only if it equals the target's own draw, so it changes no token."""

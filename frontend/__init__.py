"""The frontend process: text in, text out. It never imports torch or touches a GPU."""

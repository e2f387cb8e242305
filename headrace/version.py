"""The release's number. The build reads it from here, so a checkout knows it without installing."""

VERSION = "0.1.0"

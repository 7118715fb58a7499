"""Whether a server's tokens are drawn as its sampling parameters say."""

"""How fast a census is, against the obvious way and against the floor. See docs/speed.md."""

"""Results as files: a page to read, and the formats that CI takes."""

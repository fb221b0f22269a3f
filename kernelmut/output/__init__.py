"""Files that are written from results: reports and generated tests."""
